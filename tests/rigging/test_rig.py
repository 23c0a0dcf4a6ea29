"""Tests of the files exported for the demo head's rig."""

import json
import shutil
import struct

import igl
import numpy as np
import pytest
import trimesh
from igl.predicates import find_self_intersections
from PIL import Image

import h3dnet
from h3dnet.cli.launch import launch_command
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import transform_points
from h3dnet.rigging.delighting import remove_lighting
from h3dnet.rigging.template import build_template
from tests.browser import NEEDS_CHROMIUM, capture_canvas, open_report
from tests.shapes import DEMO_DIRECTORY, STORED_DIRECTORY

VIEW_DIRECTION = np.array([0, 0, -1.0])


class GlbReader:
    def __init__(self, path):
        content = path.read_bytes()
        (length,) = struct.unpack("<I", content[12:16])
        self.document, self._buffer = json.loads(content[20 : 20 + length]), content[28 + length :]
        self.face = self.document["meshes"][0]

    def read_accessor(self, index):
        accessor = self.document["accessors"][index]
        view = self.document["bufferViews"][accessor["bufferView"]]
        content = self._buffer[view["byteOffset"] :][: view["byteLength"]]
        dtype = {5126: "f4", 5125: "u4", 5121: "u1"}[accessor["componentType"]]
        return np.frombuffer(content, dtype).reshape(accessor["count"], -1)

    def read_surface(self, material, **units):
        """Return the primitive with `material` in mm, morphed by the face unit weights `units`."""
        names = [entry["name"] for entry in self.document["materials"]]
        (primitive,) = (entry for entry in self.face["primitives"] if names[entry["material"]] == material)
        targets = dict(zip(self.face["extras"]["targetNames"], primitive["targets"], strict=True))
        offsets = sum(weight * self.read_accessor(targets[unit]["POSITION"]) for unit, weight in units.items())
        vertices = 1000 * (self.read_accessor(primitive["attributes"]["POSITION"]) + offsets)
        return Surface(vertices, self.read_accessor(primitive["indices"]).reshape(-1, 3))

    def measure_visible_area(self, material, centre, **units):
        """Return the area in square mm of `material` that is visible from the front, within 20 mm of `centre`."""
        origins = np.c_[centre[:2] + np.indices((80, 80)).reshape(2, -1).T / 2 - 20, np.full(6400, 500)]
        depths = np.full((2, len(origins)), -np.inf)
        surfaces = self.read_surface(material, **units), self.read_surface("skin", **units)
        for row, surface in zip(depths, surfaces, strict=True):
            ray_indices, hits = surface.cast_rays(origins, VIEW_DIRECTION)
            row[ray_indices] = hits.interpolate_values(surface.vertices)[:, 2]
        return (depths[0] > depths[1]).sum() / 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rigged")
    shutil.copytree(DEMO_DIRECTORY, directory / "scene", ignore=shutil.ignore_patterns("*.obj", "*.txt", "regions"))
    overrides = [f"method.stages.{stage}.steps=2" for stage in ("medium", "fine")]
    launch_command("reconstruct", [f"scene={directory}/scene", f"out={directory}/run", "export=false", *overrides])
    launch_command("rig", [f"{directory}/run", "texture_size=1024"])
    return directory / "run"


@pytest.fixture(scope="module")
def glb(run):
    return GlbReader(run / "rig/rig.glb")


@pytest.fixture(scope="module")
def head(run):
    """The reconstructed surface and landmarks, in the rig's frame."""
    head = h3dnet.load_run(run)
    landmarks = {name: transform_points(head.mm_from_mesh, point) for name, point in head.landmarks.items()}
    return Surface(transform_points(head.mm_from_mesh, head.mesh.vertices), head.mesh.faces), landmarks


def test_rig_skin_matches_mesh_without_self_intersections(run, glb, head):
    (surface, landmarks), skin = head, glb.read_surface("skin")
    face = np.linalg.norm(surface.vertices - landmarks["nose_base"], axis=1) < 60
    assert (
        np.minimum(
            *(glb.read_surface(name).compute_distances(surface.vertices[face]) for name in ("skin", "eyes"))
        ).mean()
        < 0.25
    )
    welded = trimesh.Trimesh(skin.vertices, skin.faces)
    assert not find_self_intersections(np.array(welded.vertices), np.array(welded.faces))[0]
    assert (welded.body_count, len(igl.boundary_loop_all(np.array(welded.faces)))) == (1, 1)
    origins = landmarks["nose_base"] + np.random.default_rng(0).uniform(-45, 45, (2000, 3)) - 99 * VIEW_DIRECTION
    ray_indices, hits = skin.cast_rays(origins, VIEW_DIRECTION)
    assert (np.cross(*np.diff(skin.vertices[hits.corners], axis=1).swapaxes(0, 1))[:, 2] > 0).all()
    assert len(ray_indices) > 1900


@pytest.mark.parametrize(("side", "other"), [("left", "right"), ("right", "left")])
def test_blink_closes_only_its_eye(glb, head, side, other):
    unit, pupil, other_pupil = f"eyeBlink{side.title()}", head[1][f"{side}_pupil"], head[1][f"{other}_pupil"]
    areas = [glb.measure_visible_area("eyes", pupil, **{unit: weight}) for weight in (0, 0.5, 1)]
    assert 250 > areas[0] > 60
    assert areas[0] * 0.7 > areas[1] > 1 > areas[2]
    assert glb.measure_visible_area("eyes", other_pupil, **{unit: 1}) == pytest.approx(
        glb.measure_visible_area("eyes", other_pupil), abs=2
    )


def test_jaw_open_separates_lips_and_moves_lower_teeth(glb, head):
    mouth = (head[1]["upper_lip"] + head[1]["lower_lip"]) / 2
    assert glb.measure_visible_area("teeth", mouth) < 30 < 100 < glb.measure_visible_area("tongue", mouth, jawOpen=1)
    y_offsets = (glb.read_surface("teeth").vertices - glb.read_surface("teeth", jawOpen=1).vertices)[:, 1]
    assert ((y_offsets == 0).mean(), (y_offsets > 5).mean()) == (0.5, 0.5)


def test_glb_has_arkit_units_and_joints_at_eyeball_centres(glb):
    names, nodes = glb.face["extras"]["targetNames"], glb.document["nodes"]
    assert len({*names}) == 52
    assert {"browInnerUp", "cheekPuff", "mouthSmileLeft", "noseSneerRight", "tongueOut"} < {*names}
    assert [node["name"] for node in nodes] == ["root", "neck", "head", "left_eye", "right_eye", "face", "hair"]
    eyes, attributes = glb.read_surface("eyes"), glb.face["primitives"][1]["attributes"]
    centres = -1000 * glb.read_accessor(glb.document["skins"][0]["inverseBindMatrices"])[:, 12:15]
    assert centres[3] == pytest.approx(1000 * np.sum([node["translation"] for node in nodes[:4]], axis=0), abs=0.01)
    radii = np.linalg.norm(eyes.vertices - centres[glb.read_accessor(attributes["JOINTS_0"])[:, 0]], axis=1)
    assert np.ptp(radii) < 0.01 < 12 < radii.mean() < 16
    assert np.allclose(glb.read_accessor(glb.face["primitives"][0]["attributes"]["WEIGHTS_0"]).sum(axis=1), 1)


def test_obj_preserves_quads_and_matches_glb_in_metres(run):
    vertices, uvs, _, quads, uv_quads, _ = igl.readOBJ(run / "rig/rig.obj")
    assert np.array_equal(quads, build_template().quads)
    face = np.linalg.norm(vertices[quads].mean(axis=1) - vertices[vertices[:, 2].argmax()], axis=1) < 22
    assert len({*igl.vertex_components(np.r_[uv_quads[:, :3], uv_quads[:, 1:]])[uv_quads[face, 0]]}) == 1
    assert 0 < uvs.min() < uvs.max() < 1
    glb_mesh = trimesh.load_mesh(run / "rig/rig.glb")
    assert Surface(1000 * glb_mesh.vertices, glb_mesh.faces).compute_distances(vertices).max() < 0.01


def test_texture_maps_match_mesh_colours_and_normals(run, glb, head):
    (surface, landmarks), skin, attributes = head, glb.read_surface("skin"), glb.face["primitives"][0]["attributes"]
    face_indices = np.flatnonzero(np.linalg.norm(surface.vertices - landmarks["nose_base"], axis=1) < 45)
    closest = skin.locate_points(surface.vertices[face_indices])

    def sample_texture(name):
        image = np.asarray(Image.open(run / "rig" / name)) / 255
        columns, rows = (
            (len(image) * closest.interpolate_values(glb.read_accessor(attributes["TEXCOORD_0"]))).astype(int).T
        )
        return image[rows, columns]

    colours = h3dnet.load_run(run).mesh.visual.vertex_colors[face_indices, 1]
    assert np.corrcoef(sample_texture("colour.jpg")[:, 1], colours)[0, 1] > 0.7
    normals, tangents = (
        trimesh.unitize(closest.interpolate_values(glb.read_accessor(attributes[key])[:, :3]))
        for key in ("NORMAL", "TANGENT")
    )
    mapped = np.einsum(
        "na,anb->nb", 2 * sample_texture("normal.png") - 1, [tangents, np.cross(normals, tangents), normals]
    )
    errors = [np.linalg.norm(estimate - surface.normals[face_indices], axis=1) for estimate in (mapped, normals)]
    assert np.median(errors[0]) < 0.6 * np.median(errors[1])


def test_delighting_removes_shading_and_highlight_but_preserves_albedo():
    normals = trimesh.unitize(np.random.default_rng(0).normal(size=(8000, 3))) * [1, 1, 0.5] + [0, 0, 0.7]
    normals, light = trimesh.unitize(normals), trimesh.unitize([0.5, 0.4, 0.8])
    albedo = np.where(mole := np.arange(8000)[:, None] % 101 == 0, 0.4, 1) * np.array([0.55, 0.32, 0.24])
    shaded = albedo * (0.35 + 0.65 * (normals @ light).clip(min=0))[:, None] + 0.25 * normals[:, 2:] ** 150
    before, after = shaded ** (1 / 2.2), remove_lighting(shaded ** (1 / 2.2), normals, np.ones(8000), np.ones(8000))
    assert (after[~mole[:, 0]].std(axis=0) < before[~mole[:, 0]].std(axis=0) / 3).all()
    assert after[mole[:, 0]].mean() < 0.75 * after.mean()


def test_mtl_references_normal_map_as_map_bump(run):
    statements = dict(line.split(maxsplit=1) for line in (run / "rig/rig.mtl").read_text().splitlines())
    assert np.asarray(Image.open(run / "rig" / statements["map_Bump"])).mean(axis=(0, 1)).argmax() == 2


def test_rig_command_skips_finished_output_and_rejects_invalid_paths(cli, run):
    assert cli("rig", run, "texture_size=1024").startswith("Already finished")
    assert json.loads((run / "rig/run.json").read_text())["warnings"] == []
    with pytest.raises(SystemExit, match="would replace the input"):
        cli("rig", run, f"out={run}", "overwrite=true")
    with pytest.raises(h3dnet.InputError, match="must differ from run"):
        h3dnet.rig(run, run)
    with pytest.raises(SystemExit, match="holds no finished head"):
        cli("rig", f"run={DEMO_DIRECTORY}", f"out={run}/nothing")


def test_legacy_run_yields_same_topology_with_warning(run, tmp_path):
    mesh = trimesh.load_mesh(run / "mesh.ply", process=False)
    mesh.vertex_attributes = {"confidence": np.full(len(mesh.vertices), 0.5, np.float32)}
    mesh.export(tmp_path / "mesh.ply")
    (tmp_path / "landmarks.json").write_text(
        json.dumps(dict([*json.loads((run / "landmarks.json").read_text()).items()][:12]))
    )
    record = json.loads((STORED_DIRECTORY / "run.json").read_text())
    record["settings"]["scene"] = str(DEMO_DIRECTORY)
    record["size"] = "The size is the calibration's, unless that has a unit other than mm, cm, inches or metres."
    (tmp_path / "run.json").write_text(json.dumps(record))
    (warning,) = h3dnet.rig(tmp_path, tmp_path / "rig", texture_size=256)
    assert "the rig covers both" in warning  # There is no second warning about missing images.
    assert h3dnet.load_run(tmp_path).size_source == "calibration"
    old, new = (igl.readOBJ(directory / "rig/rig.obj") for directory in (tmp_path, run))
    assert np.array_equal(old[3], new[3])
    np.testing.assert_allclose(old[1], new[1], atol=1e-5)
    measured, expected = h3dnet.measure(tmp_path), h3dnet.measure(run)
    assert all(abs(entry["mm"] - expected[name]["mm"]) < entry["uncertainty_mm"] for name, entry in measured.items())


@pytest.mark.full
@NEEDS_CHROMIUM
def test_report_controls_change_rendered_image(run):
    with open_report(run / "rig/report.html") as (_, viewer):
        screenshots = [capture_canvas(viewer)]
        for name in ("Blink", "Open the jaw"):
            viewer.fill(f"[name='{name}']", "1")
            screenshots.append(capture_canvas(viewer))
        viewer.uncheck("[name=hair]")
        assert len({*screenshots, capture_canvas(viewer)}) == 4
