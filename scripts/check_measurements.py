"""Report the coverage of measurement uncertainty intervals on synthetic subjects, one third of them bald.

python scripts/check_measurements.py FACEKIT OUT --people 24
"""

import argparse
from itertools import islice
from pathlib import Path

import fast_simplification
import numpy as np

import h3dnet
from h3dnet.geometry.keypoints import ANATOMICAL_KEYPOINTS
from h3dnet.geometry.surface import Surface
from h3dnet.postprocess.measurements import MEASUREMENT_NAMES, compute_measurement_paths
from h3dnet.reporting.formats import to_markdown
from h3dnet.reporting.tables import Table
from h3dnet.runs.files import read_json, remove_path, write_json
from h3dnet.synthetic.colouring import EYES, build_albedo
from h3dnet.synthetic.facekit import LANDMARKS, load_facekit
from h3dnet.synthetic.population import make_population, subdivide_surface
from h3dnet.synthetic.renderer import Lighting, MeshRenderer
from h3dnet.workflows.synthesize import RenderSettings, render_scene

SEED = 11
"""The subjects of this seed are held out from the training data of every prior."""


def generate_scenes(facekit_directory: Path, output_directory: Path, indices: range) -> None:
    population = make_population(load_facekit(facekit_directory), 32, SEED)
    keypoint_locations = population.canonical.head.locate_points(np.array([*ANATOMICAL_KEYPOINTS.values()]))
    for index in (index for index in indices if not (output_directory / str(index) / "truth.json").exists()):
        candidates = (population[1000 * index + offset] for offset in range(1000))
        is_bald = index % 3 == 0
        (subject,) = islice((candidate for candidate in candidates if (candidate.hair.style == "bald") == is_bald), 1)
        head, mesh, rng = subject.skin.head, subject.build_mesh(1.5), np.random.default_rng([SEED, index])
        surface = Surface(*fast_simplification.simplify(mesh.vertices, mesh.faces, target_count=70_000))
        landmarks_68 = head.vertices[population.facekit.landmarks]
        landmarks = {name: landmarks_68[landmark_index] for name, landmark_index in LANDMARKS.items()}
        landmarks |= dict(zip(ANATOMICAL_KEYPOINTS, keypoint_locations.interpolate_values(head.vertices), strict=True))
        for side, eye in zip(("right", "left"), EYES, strict=True):  # Match the pupil positions in the albedo.
            landmarks[f"{side}_pupil"] = landmarks_68[eye][[1, 2, 4, 5]].mean(axis=0)
        albedo = build_albedo(subject, surface.vertices, landmarks_68, rng)
        renderer = MeshRenderer(surface, albedo, Lighting.from_rng(rng))
        remove_path(scene_directory := output_directory / str(index))
        scene_directory.mkdir(parents=True)
        render_scene(surface, landmarks, [renderer] * 8, scene_directory, RenderSettings(8, 512, index))
        paths = compute_measurement_paths(subdivide_surface(head), landmarks)
        write_json(scene_directory / "truth.json", {name: path.length for name, path in paths.items()})


def compute_errors(output_directory: Path, index: int) -> np.ndarray:
    """Return (signed error, uncertainty) in mm per measurement. An even `index` uses 3 views, an odd one 8."""
    scene_directory = output_directory / str(index)
    if not (run_directory := output_directory / "runs" / str(index)).exists():
        scene = h3dnet.load_scene(scene_directory, "V8" if index % 2 else "V3")
        h3dnet.reconstruct(scene, unit="mm").save(run_directory)
    expected = read_json(scene_directory / "truth.json", "the ground-truth measurements")
    actual = h3dnet.measure(run_directory)
    return np.array(
        [(actual[name]["mm"] - expected[name], actual[name]["uncertainty_mm"]) for name in MEASUREMENT_NAMES]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("facekit", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--people", type=int, default=24)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    generate_scenes(options.facekit, options.out, indices := range(options.first, options.first + options.people))
    results, is_bald = np.array([compute_errors(options.out, index) for index in indices]), np.array(indices) % 3 == 0
    for title, group in (("Bald", results[is_bald]), ("With hair", results[~is_bald])):
        errors, uncertainties = np.abs(group[..., 0]), group[..., 1]
        is_covered = errors <= uncertainties
        statistics = zip(
            MEASUREMENT_NAMES, errors.mean(axis=0), uncertainties.mean(axis=0), is_covered.mean(axis=0), strict=True
        )
        rows = [
            [name, f"{error:.1f}", f"{uncertainty:.1f}", f"{coverage:.0%}"]
            for name, error, uncertainty, coverage in statistics
        ]
        title += f": {len(group)} subjects, {is_covered.mean():.0%} coverage"
        print(to_markdown(Table(title, [["", "Mean error, mm", "Mean uncertainty, mm", "Coverage"], *rows])))


if __name__ == "__main__":
    main()
