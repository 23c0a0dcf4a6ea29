"""Tests of the portrait renderer on analytic shapes, and of the predictor's training on its images."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh

from h3dnet.geometry.cameras import Cameras, make_pixel_grid
from h3dnet.geometry.parts import Part
from h3dnet.predictors.decoder import GEOMETRY_STRIDE, DenseDecoder
from h3dnet.synthetic.portraits import sampler
from h3dnet.synthetic.portraits.materials import Material, sample_materials
from h3dnet.synthetic.portraits.meshes import PortraitMesh, merge_meshes
from h3dnet.synthetic.portraits.renderer import PortraitRenderer

SPHERE = trimesh.creation.icosphere(4, 100)
CAMERA = Cameras.from_look_at(np.array([[0, 0, 1000.0]]), np.zeros(3), 250.0, 64)


def build_sphere(opacities=1.0):
    return PortraitMesh.from_triangles(np.array(SPHERE.vertices), np.array(SPHERE.faces), Material.SKIN, opacities)


def render_meshes(*meshes):
    rng = np.random.default_rng(0)
    return PortraitRenderer(merge_meshes(meshes), rng).render_view(CAMERA, 64, sample_materials(rng, False), rng)


@pytest.mark.parametrize("opacity", [1.0, 0.3])
def test_coverage_is_projected_area_times_opacity(opacity):
    render = render_meshes(build_sphere(opacity))
    expected = opacity * np.pi * (2 * 250 * 100) ** 2 / (1000**2 - 100**2)
    assert (render.parts == Part.SKIN).sum() == pytest.approx(expected, rel=0.02)
    assert (render.radiance.amax(dim=0) > 0).sum() >= expected / 4


def test_strand_is_drawn_only_where_it_is_in_front():
    strands = np.array([[[-120, y, z], [120, y, z]] for y, z in ((30, 110), (-30, -110))], float)
    parts = render_meshes(
        build_sphere(), PortraitMesh.from_strands(strands, np.array([0, 0, 1]), Material.HAIR, np.ones(3))
    ).parts
    rows = (parts == Part.HAIR).nonzero()[:, 0].unique().tolist()
    assert rows == [round(63.5 - 500 * 30 / 890), round(63.5 + 500 * 30 / 1110)]
    assert [parts[row, 64] for row in rows] == [Part.HAIR, Part.SKIN]


@pytest.mark.parametrize("seed", range(3))
def test_labels_reproject_to_their_pixels(monkeypatch, seed):
    monkeypatch.setattr(sampler, "_build_person", lambda *_: merge_meshes([build_sphere()]))
    (portrait,) = sampler.sample_portraits(None, 1, np.random.default_rng(seed))
    geometry = portrait.geometry.flatten(1).T.double()
    is_labelled, cells = geometry[:, 0].isfinite(), make_pixel_grid(*portrait.geometry.shape[1:])
    points, normals = geometry[is_labelled].split(3, dim=1)
    pixels = portrait.camera.project_points(points)[0][0]
    assert (pixels - (GEOMETRY_STRIDE * (cells[is_labelled] + 0.5) - 0.5)).abs().max() < 0.2
    assert (normals - points / 100 @ portrait.camera.rotations[0].T).abs().max() < 0.03
    assert portrait.parts.sum(dim=0).eq(1).all()


def test_pretrain_reduces_held_out_error_and_writes_decoder(cli, tmp_path, monkeypatch):
    """ICT-FaceKit is not available to the tests, so the subjects are spheres."""
    facekit = SimpleNamespace(identities=np.zeros(1), expressions=np.zeros(1))
    monkeypatch.setattr("h3dnet.workflows.pretrain.load_facekit", lambda _: facekit)
    for name in ("sample_bodies", "FaceModel"):
        monkeypatch.setattr(f"h3dnet.training.predictor.learning.{name}", lambda *_: None)
    monkeypatch.setattr(sampler, "_build_person", lambda *_: merge_meshes([build_sphere()]))
    options = "data.people=3", "data.held_out=1", "data.samples=1", "train.heads=1", "network.width=16", "train.rate=8"
    summary = cli("pretrain", "model=predictor", f"facekit={tmp_path}", f"out={tmp_path}/run", "steps=25", *options)
    assert summary.startswith("Trained on 3 images")
    assert json.loads((tmp_path / "run/run.json").read_text())["held_out"]["skin_iou"] > 0.5
    assert DenseDecoder.from_file(tmp_path / "run/prior.safetensors").size.width == 16
    with pytest.raises(SystemExit, match="facekit=DIR"):
        cli("pretrain", "model=predictor", f"scans={tmp_path}", f"out={tmp_path}/other")
