"""Face tracking in video, and selection of sharp frames with one expression that cover the range of head poses."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

import numpy as np

from h3dnet.geometry.arrays import Array
from h3dnet.io.faces import Face

YAW_STEPS_DEG, PITCH_STEP_DEG = (8.0, 12.0), 40.0
DETAIL_RANGE = (12.0, 24.0)
"""The yaw step grows over this range of median sharpness times face size, so more poor frames are selected."""
MAX_FACE_SHIFT, CUT_RATIO = 1.5, 3.0
"""A track ends if the face moves by this multiple of its size, or the image changes this much more than around it."""
FACELESS_STEP_DEG, MAX_FACELESS_FRAMES = 20.0, 10
# For each value of `measure_expression`: the percentile taken as the neutral face, and the noise sigma in mm.
NEUTRAL_PERCENTILES, EXPRESSION_SIGMAS_MM = (25, 40, 60, 60), (2.0, 4.0, 2.0, 2.0)
MAX_EXPRESSION_DEVIATION = 3.0


class FrameQuality(NamedTuple):
    yaw_deg: float
    pitch_deg: float
    sharpness: float
    size: float  # `Face.size`, in pixels.
    score: float
    expression: Array


def assign_tracks(faces: Sequence[Face | None], thumbnails: Sequence[Array]) -> list[int]:
    """Return each frame's track ID, from 1. Faceless frames continue a track, and a face after them starts one."""
    changes = np.array([np.abs(after - before).mean() for before, after in pairwise(thumbnails)])
    padded = np.pad(changes, 1, "reflect") if len(changes) else np.zeros(2)
    neighbours = np.maximum(padded[:-2], padded[2:])
    tracks = [1]
    for (before, after), is_cut in zip(pairwise(faces), changes > CUT_RATIO * neighbours, strict=True):
        is_new = after and not (before and np.linalg.norm(after.centre - before.centre) < MAX_FACE_SHIFT * before.size)
        tracks.append(tracks[-1] + bool(is_cut or is_new))
    return tracks


def select_best_per_pose_bin(qualities: Sequence[FrameQuality]) -> list[int]:
    """Return the best frame index per pose bin. Up to half of the bins are dropped for a non-neutral expression."""
    expressions = np.array([frame.expression for frame in qualities])
    neutral = np.percentile(expressions, NEUTRAL_PERCENTILES, axis=0).diagonal()
    deviations = np.linalg.norm((expressions - neutral) / EXPRESSION_SIGMAS_MM, axis=1)
    scores = np.array([frame.sharpness * frame.score**2 for frame in qualities]) / (1 + (deviations / 2) ** 4)
    median_pitch = np.median([frame.pitch_deg for frame in qualities])
    yaw_step = np.interp(np.median([frame.sharpness * frame.size for frame in qualities]), DETAIL_RANGE, YAW_STEPS_DEG)
    bins = [(round(q.yaw_deg / yaw_step), round((q.pitch_deg - median_pitch) / PITCH_STEP_DEG)) for q in qualities]
    best_indices = {bins[index]: int(index) for index in np.argsort(scores)}.values()
    threshold = max(MAX_EXPRESSION_DEVIATION, median_high(deviations[index] for index in best_indices))
    return sorted(index for index in best_indices if deviations[index] <= threshold)


def select_faceless_frames(contrasts: Sequence[float], qualities: Sequence[FrameQuality]) -> list[int]:
    """Return the highest-contrast index per interval of faceless frames, each about FACELESS_STEP_DEG of yaw long."""
    frames_per_degree = len(qualities) / max(np.ptp([frame.yaw_deg for frame in qualities]), FACELESS_STEP_DEG)
    count = int(0.8 + len(contrasts) / (frames_per_degree * FACELESS_STEP_DEG))
    count = min(count, MAX_FACELESS_FRAMES, len(contrasts))
    intervals = np.array_split(np.arange(len(contrasts)), count) if count else []
    central_halves = (indices[len(indices) // 4 : len(indices) - len(indices) // 4] for indices in intervals)
    return [max(indices.tolist(), key=contrasts.__getitem__) for indices in central_halves]
