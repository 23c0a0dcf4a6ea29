"""All logic that determines the metric scale of a head, with its source and error margin."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from h3dnet.errors import InputError, build_unknown_name_error
from h3dnet.geometry.cameras import compute_parallax
from h3dnet.geometry.landmarks import (
    HEAD_SIZE_MARGIN,
    UNITS_MM,
    compute_guessed_unit_margin,
    fit_head_frame,
    infer_unit,
)
from h3dnet.geometry.transforms import get_scale
from h3dnet.postprocess.measurements import MEASUREMENT_NAMES, UprightHead, measure_paths, transform_landmarks
from h3dnet.postprocess.meshing import MeshedHead

CALIBRATION_MARGIN, CARD_MARGIN = 0.002, 0.02
"""95% bounds on the relative error of a length."""
RELATIVE_SIZE_RANGE = (0.55, 1.45)
"""Valid head sizes, relative to an average adult's."""


class Size(NamedTuple):
    mm_per_head_unit: float
    source: str
    """calibration, card, pupils, measurement or unknown."""
    note: str
    margin: float


@dataclass(frozen=True)
class ScaleReference:
    """The user's optional scale input: a known length, a reference card, or the calibration's unit."""

    known_mm: Mapping[str, float] = field(default_factory=dict)
    card_estimator: Callable[[MeshedHead], float] | None = None
    """Returns the mm per head-frame unit."""
    unit: str | None = None

    @classmethod
    def from_options(
        cls, pupils_mm: float | None, known_mm: Mapping[str, float | None], has_card: bool, unit: str | None
    ) -> "ScaleReference":
        """Validate the options and return the reference. If `has_card` is true, the caller sets `card_estimator`."""
        lengths = {name: value for name, value in known_mm.items() if value is not None}
        for name, value in lengths.items():
            if name not in MEASUREMENT_NAMES:
                raise build_unknown_name_error("measurement", name, MEASUREMENT_NAMES)
            if not (isinstance(value, int | float) and 0 < value < 1000):
                raise InputError(f"known_mm.{name}={value} should be a length in mm, between 0 and 1000.")
        options = [*["card"] * has_card, *["pupils_mm"] * bool(pupils_mm), *(f"known_mm.{name}" for name in lengths)]
        if unit is not None and unit not in UNITS_MM:
            raise InputError(f"unit={unit} is unknown: use {', '.join(UNITS_MM)}.")
        if len(options := [*options, *["unit"] * bool(unit)]) > 1:
            raise InputError(f"{options[0]}= and {options[1]}= would both set the size: specify only one.")
        return cls({"pupil_distance": pupils_mm} if pupils_mm else lengths, unit=unit)

    @property
    def option_name(self) -> str:
        """The name of the option that sets the scale, or an empty string."""
        names = ("pupils_mm" if name == "pupil_distance" else f"known_mm.{name}" for name in self.known_mm)
        return "card" if self.card_estimator else "unit" if self.unit else next(names, "")


def estimate_metric_size(head: MeshedHead, reference: ScaleReference) -> Size:
    observations, option = head.fitted.views.observations, reference.option_name
    default_scale, capture = get_scale(head.upright_from_head), observations.scene.capture
    if not head.landmarks:
        if option:
            raise InputError(f"{option}= cannot be used, as the weights were not trained on heads.")
        note = "The size is unknown. The object is not a head, so its longest side is scaled to about 300 mm."
        return Size(default_scale, "unknown", note, 1.0)
    subject = "The exports' size" if capture.has_world else "The size"
    suffix = " mesh.ply keeps the scene's unit." if capture.has_world else ""
    if option:
        size = _compute_size_from_unit(head, reference.unit) if reference.unit else _measure_reference(head, reference)
        if not RELATIVE_SIZE_RANGE[0] < (ratio := size.mm_per_head_unit / default_scale) < RELATIVE_SIZE_RANGE[1]:
            raise InputError(f"{option}= would make the head {ratio:.0%} of an average adult's size: check its value.")
        return size._replace(note=f"{subject} comes from {size.note}, with a margin of {size.margin:.1%}.{suffix}")
    if observations.head_pose.scale_is_known and capture.has_world and not capture.unit_arbitrary:
        world_landmarks = transform_landmarks(head.world_from_head, head.landmarks)
        if unit := infer_unit(estimated_mm_per_unit := get_scale(fit_head_frame(world_landmarks))):
            margin = compute_guessed_unit_margin(UNITS_MM[unit] / estimated_mm_per_unit)
            note = (
                f"The size is the calibration's, read as {unit}, which makes the head life-size. If that is its unit, "
                f"set unit={unit}; if not, the size may be {margin:.0%} off."
            )
            return Size(get_scale(head.world_from_head) * UNITS_MM[unit], "calibration", note, margin)
    note = f"{subject} is unknown, so it defaults to an average adult's, and may be {HEAD_SIZE_MARGIN:.0%} off."
    return Size(default_scale, "unknown", f"{note} Specify card= or pupils_mm= to set it.{suffix}", HEAD_SIZE_MARGIN)


def _compute_size_from_unit(head: MeshedHead, unit: str) -> Size:
    """The margin increases with the cameras' angular error, and decreases with their parallax."""
    views = head.fitted.views
    if not (views.observations.scene.capture.has_world and views.observations.head_pose.scale_is_known):
        raise InputError("unit= cannot be used, as it needs calibrated views from two directions.")
    triangulation_margin = math.radians(views.observations.pose_sigma.pointing_deg) / compute_parallax(views.cameras)
    margin = math.hypot(CALIBRATION_MARGIN, 2 * triangulation_margin)
    return Size(get_scale(head.world_from_head) * UNITS_MM[unit], "calibration", f"the calibration, in {unit}", margin)


def _measure_reference(head: MeshedHead, reference: ScaleReference) -> Size:
    if reference.card_estimator:
        return Size(reference.card_estimator(head), "card", "the card on the forehead", CARD_MARGIN)
    ((name, mm),), frame = reference.known_mm.items(), head.upright_from_head
    upright = UprightHead.from_meshes(frame, head.surface, head.skin, head.landmarks)
    length = measure_paths(upright, head.confidence, head.part_labels > 0, 0)[name]
    source, label = ("pupils", "between the pupils") if name == "pupil_distance" else ("measurement", f"of {name}")
    scale = mm / upright.paths[name].length * get_scale(frame)
    return Size(scale, source, f"the {mm:g} mm {label}", length.uncertainty_mm / length.mm)
