"""The quality benchmark's captures: how each group is assembled, reconstructed and scored."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import trimesh
from degradations import Degradation, convert_to_greyscale, draw_spectacles, resize_image

type Metrics = dict[str, float]

FRONTAL = ("left_3quarter", "front", "right_3quarter")
SCAN_METRICS = ("face_mm", "face_normal_deg", "head_mm")


class Capture(NamedTuple):
    sources: Mapping[str, Path]
    """The file or directory to copy to each path, which is relative to the capture."""
    score: Callable[[Path], Metrics] | None = None
    degradation: Degradation | None = None


class Group(NamedTuple):
    captures: Mapping[str, Capture]
    options: Sequence[str] = ()


def build_groups(data: Path) -> dict[str, Group]:
    def build_people(
        names: Sequence[str], profiles: str = "*_profile.jpg", degradation: Degradation | None = None
    ) -> Group:
        # The file names must not guide the fit.
        return Group(
            {
                person.name: Capture(
                    {f"{index}.jpg": person / f"{name}.jpg" for index, name in enumerate(names)},
                    partial(score_person, sorted(person.glob(profiles))),
                    degradation,
                )
                for person in sorted((data / "people").iterdir())
                if all((person / f"{name}.jpg").exists() for name in names)
            }
        )

    def build_swaps(degradation: Degradation | None) -> Group:
        """Replace one side image of each person with that of the next person, alternating the side."""
        captures, swapped = build_people(FRONTAL).captures, {}
        for index, (name, other) in enumerate(pairwise([*captures, next(iter(captures))])):
            path = f"{2 * (index % 2)}.jpg"
            sources = {**captures[name].sources, path: captures[other].sources[path]}
            swapped[name] = Capture(sources, partial(score_swap, path), degradation)
        return Group(swapped)

    def build_scenes(views: str) -> Group:
        inputs = "image", "mask", "cameras.npz", "views.json"
        captures = {
            scene.name: Capture({name: scene / name for name in inputs}, partial(score_scan, scene, SCAN_METRICS))
            for scene in sorted((data / "scenes").iterdir())
        }
        return Group(captures, [f"views={views}"])

    mannequin, scanned = data / "real/mannequin", {}
    for scene in sorted((data / "scanned").iterdir()):
        calibrated = {name: scene / name for name in ("image", "cameras.npz")}
        scanned[scene.name] = Capture(calibrated, partial(score_scan, scene, SCAN_METRICS[:2]))
        scanned[f"{scene.name}_uncalibrated"] = Capture({".": scene / "image"}, partial(score_upright, scene))
    scanned["mannequin"] = Capture({"clip.mp4": mannequin / "clip.mp4"}, partial(score_points, mannequin / "face.xyz"))
    wild = [path for path in sorted((data / "wild").iterdir()) if path.is_dir() or path.suffix == ".mp4"]
    return {
        "people": build_people(FRONTAL),
        "scanned": Group(scanned),
        "wild": Group({path.stem: Capture({"." if path.is_dir() else path.name: path}) for path in wild}),
        **{views: build_scenes(views) for views in ("V1", "V3", "V8", "V32")},
        "profile": build_people([*FRONTAL, "left_profile"], "right_profile.jpg"),
        "front_profile": build_people(["front", "left_profile"], "right_profile.jpg"),
        "five": build_people([*FRONTAL, "left_profile", "right_profile"]),
        "compressed": build_people(FRONTAL, degradation=partial(resize_image, 800, 60)),
        "small": build_people(FRONTAL, degradation=partial(resize_image, 400, 90)),
        "spectacles": build_people(FRONTAL, degradation=draw_spectacles),
        "greyscale": build_people(FRONTAL, degradation=convert_to_greyscale),
        "swap": build_swaps(None),
        "small_swap": build_swaps(partial(resize_image, 400, 90)),
        "pair": Group({"vectra": scanned["vectra"]}, ["views=[0,2]"]),
        "smile": build_people(["left_3quarter", "smiling_front", "right_3quarter"]),
        "single": build_people(["front"]),
        "room": Group({"room": Capture({".": data / "real/room"})}),
    }


def reconstruct_group(group: Group, output: Path, prepared: Path | None, options: Sequence[str]) -> None:
    """Reconstruct a group as one batch. Scenes are taken from `prepared` if they are there, and otherwise added."""
    shutil.rmtree(output, ignore_errors=True)
    for name, capture in group.captures.items():
        sources = {".": prepared / name} if prepared and (prepared / name).exists() else capture.sources
        (directory := output / "inputs" / name).mkdir(parents=True)
        for path, source in sources.items():
            if source.is_dir():
                shutil.copytree(source, directory / path, dirs_exist_ok=True, copy_function=shutil.copyfile)
                (directory / path).chmod(0o755)
            elif capture.degradation:
                capture.degradation(source, directory / path)
            else:
                shutil.copyfile(source, directory / path)
    command = [sys.executable, "-P", "-m", "h3dnet", "reconstruct", f"scene={output / 'inputs'}", f"out={output}/runs"]
    with (output / "log.txt").open("w") as log:
        subprocess.run([*command, "export=false", *group.options, *options], stdout=log, stderr=log, check=False)
    for name, run in find_runs(output).items():
        if prepared and (run / "scene").exists():
            shutil.copytree(run / "scene", prepared / name, dirs_exist_ok=True)


def find_runs(output: Path) -> dict[str, Path]:
    records = sorted((output / "runs").glob("*/run.json"))
    return {Path(json.loads(path.read_text())["settings"]["scene"]).name: path.parent for path in records}


def score_run(capture: Capture, run: Path | None) -> Metrics:
    record = json.loads((run / "run.json").read_text()) if run else {}
    if not run or record["status"] != "finished":
        return {"failed": 1}
    rejected_count = sum(not image["used"] for image in record.get("pictures", ()))
    metrics = {"failed": 0, "rejected_images": rejected_count, "fit_seconds": record["seconds"]["fit"]}
    return metrics | (capture.score(run) if capture.score else {})


def score_person(profiles: Sequence[Path], run: Path) -> Metrics:
    scorer = import_module("score_people")
    scores = [scorer.score_profile(*scorer.read_run(run), load_profile(path))[0] for path in profiles]
    return {name: round(float(np.mean([score[name] for score in scores])), 4) for name in scores[0]}


def score_swap(swapped_name: str, run: Path) -> Metrics:
    images = json.loads((run / "run.json").read_text())["pictures"]
    rejected = {image["name"] for image in images if not image["used"]}
    return {"accepted_swaps": swapped_name not in rejected, "rejected_images": len(rejected - {swapped_name})}


@cache
def load_profile(path: Path) -> Any:
    return import_module("score_people").Profile(path)


def score_points(points: Path, run: Path) -> Metrics:
    return {"face_mm": import_module("score_people").score_points(run, np.loadtxt(points))["face_mm"]}


def score_scan(scene: Path, names: Sequence[str], run: Path) -> Metrics:
    scores = import_module("score").score(scene, trimesh.load_mesh(run / "mesh.ply"))
    return {name: scores[name] for name in names}


def score_upright(scene: Path, run: Path) -> Metrics:
    return import_module("score").score_upright(scene, trimesh.load_mesh(run / "mesh.ply"))
