"""capture.json: the origin of a prepared scene's cameras and masks, and the status of every input image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from h3dnet.geometry.arrays import ImageArray
from h3dnet.io.problems import Problem
from h3dnet.migrations import VERSIONS
from h3dnet.runs.files import open_document, write_json

CAPTURE_FILE = "capture.json"
FLAGS = ("cameras_guessed", "subject_moves", "has_world", "unit_arbitrary", "masks_made", "wants_exports")


@dataclass(frozen=True)
class ImageRecord:
    """The status of one input image or video frame."""

    name: str
    view: int | None = None
    """The view number, or None if the image was rejected."""
    problems: Sequence[Problem] = ()
    lens: int = 0
    """Views with the same lens ID share a focal length."""
    focal_sigma: float = 0.0
    """The relative standard deviation of the focal length."""
    track: int = 0
    """Video frames with the same positive ID follow one face without a cut, and so show one person."""
    preview: ImageArray | None = field(default=None, compare=False, repr=False)
    """A thumbnail for the report. It is not serialised."""

    @property
    def problem_text(self) -> str:
        return "; ".join(problem.text.rstrip(".") for problem in self.problems)

    @property
    def summary(self) -> dict[str, Any]:
        """The image's entry in run.json."""
        codes = [problem.code for problem in self.problems]
        return {"name": self.name, "used": self.view is not None, "problems": codes}

    def add_problems(self, *problems: Problem) -> "ImageRecord":
        return replace(self, problems=(*self.problems, *problems))

    def mark_rejected(self, *problems: Problem) -> "ImageRecord":
        return replace(self.add_problems(*problems), view=None)


@dataclass(frozen=True)
class Capture:
    """Independent flags that describe a capture. The defaults are those of a calibrated scene with masks."""

    cameras_guessed: bool = False
    subject_moves: bool = False
    """Whether the subject can move between images, as in a capture without a camera rig."""
    has_world: bool = True
    """Whether the cameras are in a user-defined world frame, in which the mesh is then returned."""
    unit_arbitrary: bool = False
    """Whether the world scale is arbitrary, as after structure from motion."""
    masks_made: bool = False
    wants_exports: bool = False
    records: Sequence[ImageRecord] = field(default_factory=list)
    sources: Sequence[str] = ()
    """The hashes of the scene's input files."""

    def get_record(self, view: int) -> ImageRecord:
        return next((record for record in self.records if record.view == view), ImageRecord(f"view {view}", view))

    def get_lenses(self, views: Sequence[int]) -> tuple[list[int], list[float]]:
        records = [self.get_record(view) for view in views]
        return [record.lens for record in records], [record.focal_sigma for record in records]

    def write_file(self, directory: Path) -> None:
        entries = [
            {key: getattr(record, key) for key in ("name", "view", "lens", "focal_sigma", "track")}
            | {"problems": dict(record.problems)}
            for record in self.records
        ]
        content = {"version": VERSIONS[CAPTURE_FILE]} | {name: getattr(self, name) for name in FLAGS}
        write_json(directory / CAPTURE_FILE, {**content, "shots": entries, "sources": self.sources})

    @classmethod
    def from_directory(cls, directory: Path) -> "Capture":
        if not (path := directory / CAPTURE_FILE).exists():
            return cls()
        with open_document(path, CAPTURE_FILE, "capture metadata") as content:
            flags, records = {name: bool(content[name]) for name in FLAGS}, list(map(_parse_record, content["shots"]))
            return cls(**flags, records=records, sources=list(content.get("sources", ())))


UNCALIBRATED_CAPTURE = Capture(
    cameras_guessed=True, subject_moves=True, has_world=False, unit_arbitrary=True, wants_exports=True
)


def _parse_record(entry: Mapping[str, Any]) -> ImageRecord:
    problems = tuple(Problem(code, str(text)) for code, text in entry["problems"].items())
    numbers = int(entry["lens"]), float(entry["focal_sigma"]), int(entry.get("track", 0))
    return ImageRecord(str(entry["name"]), entry["view"], problems, *numbers)
