"""The stages of a fit, and the list of steps that they expand to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from h3dnet.errors import InputError
from h3dnet.runs.settings import validate_positive


@dataclass
class Stage:
    steps: int


@dataclass
class FastStage(Stage):
    """`steps` is a maximum: the stage ends when the solver converges."""

    free: list[str]
    """The parameter groups to optimise: `latents`, `cameras`, `motion` (with `cameras`), and names of grids."""
    losses: list[str]
    """The active losses. A loss that no stage lists is active in all of the method's `stages`."""
    spacing_mm: float
    """Distance between rays on the head. It is doubled elsewhere."""
    weights: dict[str, float] = field(default_factory=dict)
    """Factors on the method's loss weights."""
    blur_mm: float = 0
    """Of the images. The patch size grows with it."""
    outline_mm: float = 0
    """Expected distance between the surface and the silhouettes."""
    non_face_weight: float = 0
    """Weight of photo-consistency outside the face, where early stages are too far from the surface to match."""
    search_mm: float = 0
    """Range of the plane sweep along the normal."""
    track_outlier_scale: float = 1
    """Factor on the Cauchy scale of the tracks' reprojection errors."""
    match_tracks: bool = False
    """Whether the stage begins by matching feature tracks. Otherwise it keeps those of an earlier stage."""
    wide_search: bool = False
    """Whether tracks are also matched at the coarsest scale."""
    reuse_rays: bool = False
    """Whether rays start at the previous step's hits instead of being resampled."""


@dataclass
class NeuralStage(Stage):
    """`steps` counts epochs of one step per view."""

    rate: float
    """Factor on the learning rates."""
    sharpness: float
    """IDR's alpha: the slope of the sigmoid that converts distance to occupancy in the mask loss."""
    decoder: bool
    """Whether the weights of the SDF network are optimised."""


class Step(NamedTuple):
    stage: str
    stage_step: int
    is_last: bool


def build_schedule(stages: Mapping[str, Stage], step_count: int) -> list[Step]:
    """Scale the stages' lengths to a total of `step_count`. A short schedule may omit entire stages."""
    total, cumulative, steps = sum(stage.steps for stage in stages.values()), 0, list[Step]()
    validate_positive({"steps": step_count, "the sum of the stages' steps": total})
    for name, stage in stages.items():
        if stage.steps < 0:
            raise InputError(f"method.stages.{name}.steps={stage.steps} must not be negative.")
        cumulative += stage.steps
        count = -(-cumulative * step_count // total) - len(steps)
        steps += [Step(name, index, index + 1 == count) for index in range(count)]
    return steps
