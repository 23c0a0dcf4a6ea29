import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import trimesh
from PIL import Image

import h3dnet
from h3dnet.geometry.keypoints import ANATOMICAL_KEYPOINTS
from h3dnet.geometry.landmarks import CORE_LANDMARKS
from h3dnet.geometry.surface import Surface
from h3dnet.postprocess.measurements import MEASUREMENT_NAMES, UprightHead, compute_measurement_paths, measure_paths
from h3dnet.runs.configs import compose_config
from tests.shapes import STORED_DIRECTORY

LANDMARKS = ANATOMICAL_KEYPOINTS | {name: np.array(point) for name, point in CORE_LANDMARKS.items()}
RADII, CENTRE = np.array([76, 90, 99.0]), np.array([0, 56, 8.6])


def make_ellipsoid(offset_mm=0):
    sphere = trimesh.creation.icosphere(6)
    return Surface(CENTRE + sphere.vertices * (RADII + offset_mm), sphere.faces)


def test_ellipsoid_measurements_match_analytic_values_and_exclude_ears():
    skull, ears = make_ellipsoid(), trimesh.creation.box([190, 50, 30]).apply_translation([0, 10, 0])
    skin = Surface(np.r_[skull.vertices, ears.vertices], np.r_[skull.faces, ears.faces + len(skull.vertices)])
    lengths = {name: path.length for name, path in compute_measurement_paths(skin, LANDMARKS).items()}
    assert lengths["head_circumference"] == pytest.approx(4 * 99 * scipy.special.ellipe(1 - (76 / 99) ** 2), abs=0.2)
    assert [lengths["head_breadth"], lengths["head_length"]] == pytest.approx([152, 198], abs=0.1)
    assert [lengths["mouth_width"], lengths["pupil_distance"]] == pytest.approx([50, 62.6])


def test_uncertainty_increases_with_hair_low_confidence_and_size_margin():
    skin = make_ellipsoid()
    ones = np.ones(len(skin.vertices))

    def get_margin(head=skin, confidence=ones, size_margin=0.0):
        upright = UprightHead.from_meshes(np.eye(4), head, skin, LANDMARKS)
        return measure_paths(upright, confidence, 0 * ones, size_margin)["head_length"].uncertainty_mm

    assert 2 * get_margin() < min(get_margin(head=make_ellipsoid(15)), get_margin(confidence=0 * ones))
    assert get_margin(size_margin=0.1) == pytest.approx(np.hypot(get_margin(), 19.8), abs=0.1)


def test_known_mm_config_lists_every_measurement():
    assert tuple(compose_config("reconstruct", []).known_mm) == MEASUREMENT_NAMES


def test_batch_csv_escapes_names_and_lists_failed_runs(cli, demo_head, tmp_path):
    demo_head.save(tmp_path / "in/=a,b")
    (tmp_path / "in/failed").mkdir()
    shutil.copy(STORED_DIRECTORY / "run.json", tmp_path / "in/failed")
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"\(failed\)\. Measured 1 of 2 heads"):
            cli("measure", f"run={tmp_path}/in")
    output_directory = tmp_path / "in/measurements"
    finished, failed = csv.DictReader((output_directory / "measurements.csv").open(encoding="utf-8-sig"))
    measurements = json.loads((output_directory / "heads/=a,b/measurements.json").read_text())
    assert measurements == h3dnet.measure(tmp_path / "in/=a,b")
    assert (finished["run"], finished["size_source"], failed["head_breadth_mm"]) == ("'=a,b", "calibration", "")
    assert float(finished["mouth_width_uncertainty_mm"]) == measurements["mouth_width"]["uncertainty_mm"]
    mouth_vector = demo_head.landmarks["left_lips"] - demo_head.landmarks["right_lips"]
    assert measurements["mouth_width"]["mm"] == pytest.approx(np.linalg.norm(mouth_vector), abs=0.06)


def test_measure_writes_table_and_image_without_importing_torch(demo_head, tmp_path):
    demo_head.save(tmp_path)
    script = "import sys; from h3dnet.cli.main import main; main(); assert 'torch' not in sys.modules"
    table = subprocess.check_output([sys.executable, "-c", script, "measure", tmp_path], text=True)
    assert all(name in table for name in MEASUREMENT_NAMES)
    assert np.ptp(Image.open(tmp_path / "measurements/measurements.png"), axis=2)[:, :1280].max() > 100
