import json
import shutil

import numpy as np
import pytest
import trimesh

import h3dnet
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.evaluation.scores import Evaluator
from h3dnet.geometry.cameras import Cameras, angles_to_directions
from h3dnet.geometry.surface import Surface
from h3dnet.io.scene import Scene
from h3dnet.methods.pixel2mesh.crops import crop_views
from h3dnet.methods.pixel2mesh.method import Pixel2MeshModel, predict_mesh
from h3dnet.prior.prior import get_builtin_prior_path
from h3dnet.synthetic.renderer import MeshRenderer, build_vertex_albedo
from h3dnet.training.pixel2mesh.examples import Example, augment_example, build_object_example
from tests.shapes import DEMO_DIRECTORY

TINY_OPTIONS = ("network.vertices=24", "network.width=16", "network.depth=1", "data.samples=1500", "train.points=500")


@pytest.fixture(scope="module")
def box_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("boxes")
    for index in range(3):
        trimesh.creation.box([1, 0.4 + 0.03 * index, 0.4]).export(directory / f"{index}.ply")
    return directory


def test_builtin_weights_produce_accurate_mesh_and_standard_outputs(cli, tmp_path):
    cli("demo", "method=pixel2mesh", "export=false", f"out={tmp_path}")
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert scores["face_unaligned_mm"] < 2.5
    assert scores["head_mm"] < 8
    assert trimesh.load_mesh(tmp_path / "mesh.ply").is_watertight
    assert "nose_tip" in json.loads((tmp_path / "landmarks.json").read_text())


def test_prediction_is_invariant_to_view_order_and_depends_on_images(demo_scene, ring_scene):
    network = Pixel2MeshModel.from_file(get_builtin_prior_path("pixel2mesh")).network
    example = Example(crop_views(demo_scene, np.eye(4)), None)
    mesh, reordered = (predict_mesh(network, example.select_views(order).crops) for order in ([0, 1, 2], [2, 0, 1]))
    assert np.abs(mesh.vertices - reordered.vertices).mean() < 0.1
    other_subject = predict_mesh(network, crop_views(h3dnet.load_scene(ring_scene, "V3"), np.eye(4)))
    evaluator = Evaluator(read_ground_truth(DEMO_DIRECTORY))
    meshes = (trimesh.Trimesh(surface.vertices, surface.faces, process=False) for surface in (mesh, other_subject))
    error_mm, other_error_mm = (evaluator.evaluate_mesh(mesh).scores["head_mm"] for mesh in meshes)
    assert error_mm < 0.8 * other_error_mm


def test_missing_or_mismatched_weights_error_includes_path(demo_scene, tmp_path):
    for path in (tmp_path / "missing.safetensors", get_builtin_prior_path("head")):
        with pytest.raises(h3dnet.InputError, match=path.name):
            h3dnet.reconstruct(demo_scene, "pixel2mesh", prior=path)
    with pytest.raises(h3dnet.InputError, match=r"pixel2mesh\.safetensors is not an h3dnet prior"):
        h3dnet.reconstruct(demo_scene, prior=get_builtin_prior_path("pixel2mesh"))


def test_augmented_target_points_project_inside_mask():
    cone = trimesh.creation.cone(0.3, 1).apply_transform(trimesh.transformations.euler_matrix(1, 2, 3))
    example = build_object_example(cone, 300, np.random.default_rng(0))
    for seed in range(4):
        (pixels, cameras), target = augment_example(example, 300, np.random.default_rng(seed))
        x, y = cameras.project_points(target[:, :3])[0][0].round().long().clamp(0, pixels.shape[-1] - 1).T
        assert (pixels[0, 3, y, x] > 0).float().mean() > 0.95


def test_pretrain_on_mesh_directory_learns_object_shape(cli, box_directory, tmp_path):
    mesh_directory = shutil.copytree(box_directory, tmp_path / "meshes")
    (mesh_directory / "truncated.ply").write_text("ply")
    options = ["model=pixel2mesh", "network.initial=sphere", "steps=60", *TINY_OPTIONS]
    cli("pretrain", f"meshes={mesh_directory}", f"out={tmp_path}", *options)
    assert "truncated.ply is invalid" in (tmp_path / "run.json").read_text()
    box = trimesh.creation.box([1, 0.43, 0.4])
    cameras = Cameras.from_look_at(
        3 * angles_to_directions(np.array([0.0, -45, 45]), np.zeros(3)), np.zeros(3), 260.0, 128
    )
    renderer = MeshRenderer(Surface(box.vertices, box.faces), build_vertex_albedo(np.full((8, 3), 0.5)))
    renders = [renderer.render_view(cameras, view, 128, np.random.default_rng(0)) for view in range(3)]
    images, masks = zip(*renders, strict=True)
    scene = Scene(images, masks, cameras, range(3))
    mesh = h3dnet.reconstruct(scene, "pixel2mesh", prior=tmp_path / "prior.safetensors").mesh
    initial_mesh = trimesh.creation.icosphere(2, 130 / 300)
    assert (
        renderer.surface.compute_distances(mesh.vertices).mean()
        < 0.6 * renderer.surface.compute_distances(initial_mesh.vertices).mean()
    )


def test_ablation_sweep_shares_cache_and_produces_report_table(cli, box_directory, tmp_path):
    options = [
        f"meshes={box_directory}",
        "ablation=no_unpooling,no_residual",
        "network.initial=noisy_ellipsoid",
        "steps=2",
        *TINY_OPTIONS,
    ]
    assert cli("pretrain", "experiment=pixel2mesh_ablations", f"out={tmp_path}", *options).startswith("All 2 jobs")
    assert len(list(tmp_path.glob("samples/*/*"))) == 3
    cli("report", f"runs={tmp_path}")
    assert "| noisy\\_ellipsoid | no\\_unpooling | 2 |" in (tmp_path / "report/report.md").read_text()
