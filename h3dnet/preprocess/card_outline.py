"""Detection of the four edges of an ID-1 card in a plane, robust to its colours and to occlusion by fingers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, gaussian_filter1d, maximum_filter1d, uniform_filter1d

from h3dnet.geometry.arrays import Array, Indices
from h3dnet.geometry.transforms import make_rotation_2d

CARD_SIZE_MM, CORNER_RADIUS_MM = np.array([85.60, 53.98]), 3.2  # Size and corner radius of ISO/IEC 7810 ID-1.
SEARCH_RADIUS_MM = 96
WIDTHS_MM, ROLLS_DEG, MAX_OFFSET_MM = np.arange(66, 126, 2), np.arange(-22, 22.1, 1.0), 32
MAX_CANDIDATES, EDGE_RANGE_MM = 12, 4.0
STRONG_EDGE, WEAK_EDGE = 0.035, 0.02
"""Edge contrast thresholds, in log colour so that they also apply to dark skin."""
INLIER_PIXELS, INLIER_MM = 0.5, 0.2  # Maximum distance from an edge point to its line.
MIN_SIDE_SUPPORT, MIN_MEAN_SUPPORT = 0.3, 0.66  # Minimum edge support per side, and on average.
ASPECT_TOLERANCE = 0.14
SIDE_NORMALS = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])  # Outward normals of the four sides.

ColourSampler = Callable[[Array], Array]  # Returns the colours at plane coordinates, in approximate mm.


class _Box(NamedTuple):
    centre: Array
    size: Array
    roll: float


def find_outline(sample_colours: ColourSampler, pixel_mm: float) -> "Outline | None":
    outlines = (_fit_outline(sample_colours, box, pixel_mm) for box in _propose_boxes(sample_colours))
    valid_outlines = (outline for outline in outlines if outline.is_card)
    if not (best := max(valid_outlines, key=lambda outline: outline.score, default=None)):
        return None
    # Refit from a box aligned with the outline, because edges are smoothed along the sides of the box.
    top_right, top_left, bottom_left, bottom_right = best.corners
    right, up = top_right + bottom_right - top_left - bottom_left, top_right + top_left - bottom_right - bottom_left
    box = _Box(best.corners.mean(axis=0), np.linalg.norm([right, up], axis=1) / 2, np.arctan2(right[1], right[0]))
    return refined if (refined := _fit_outline(sample_colours, box, pixel_mm)).is_card else best


def _propose_boxes(sample_colours: ColourSampler) -> Iterator[_Box]:
    """Yield rectangles with the card's aspect ratio, by descending edge response along their sides."""
    coordinates, candidates = np.arange(-SEARCH_RADIUS_MM, SEARCH_RADIUS_MM + 1.0), []
    grid = np.stack(np.meshgrid(coordinates, coordinates, indexing="ij"), axis=-1)
    centres = np.flatnonzero(np.abs(coordinates) <= MAX_OFFSET_MM)
    for roll in np.radians(ROLLS_DEG):
        colours, integrals = sample_colours(grid @ make_rotation_2d(roll).T), []
        for axis in (0, 1):
            smoothed = uniform_filter1d(colours, 5, axis=1 - axis)  # Averages out noise and hair.
            normal_gradient = np.linalg.norm(np.gradient(smoothed, axis=axis), axis=2)
            tangent_gradient = np.linalg.norm(np.gradient(colours, axis=1 - axis), axis=2)
            edges = normal_gradient / (normal_gradient + tangent_gradient + STRONG_EDGE / 2)
            edges = (edges - uniform_filter1d(edges, 9, axis=axis)).clip(min=0)
            integrals.append(np.moveaxis(edges, axis, 0).cumsum(axis=1).astype(np.float32))
        for width in WIDTHS_MM:
            half_size = width // 2, round(width / 2 * CARD_SIZE_MM[1] / CARD_SIZE_MM[0])
            scores = []
            for axis, integral in enumerate(integrals):
                length, distance = half_size[1 - axis] - 3, half_size[axis]
                means = (integral[:, centres + length] - integral[:, centres - length]) / (2 * length)
                # Tilt foreshortens the card, so each side may be offset by one cell.
                means = np.sqrt(maximum_filter1d(means, 3, axis=0))
                scores.append(np.moveaxis(means[centres + distance] * means[centres - distance], 0, axis))
            score = scores[0] * scores[1]
            centre = coordinates[centres[[*np.unravel_index(score.argmax(), score.shape)]]]
            candidates.append((score.max(), _Box(make_rotation_2d(roll) @ centre, 2.0 * np.array(half_size), roll)))
    selected: list[_Box] = []
    for _, box in sorted(candidates, key=lambda candidate: -candidate[0]):
        differences = (np.abs(_get_corners(box) - _get_corners(other)).max() for other in selected)
        if len(selected) < MAX_CANDIDATES and all(difference > 2.5 for difference in differences):
            selected.append(box)
            yield box


def _get_corners(box: _Box) -> Array:
    return box.centre + (box.size / 2 * [[1, 1], [-1, 1], [-1, -1], [1, -1]]) @ make_rotation_2d(box.roll).T


class Outline(NamedTuple):
    sides: list[Array]
    supports: Array  # The fraction of each side that is a straight edge with a consistent gradient.
    corners: Array

    @property
    def is_card(self) -> bool:
        top, left, bottom, right = np.linalg.norm(self.corners - np.roll(self.corners, -1, axis=0), axis=1)
        aspect_ratio = (top + bottom) / (left + right) * CARD_SIZE_MM[1] / CARD_SIZE_MM[0]
        ratios = np.array([aspect_ratio, top / bottom, left / right])
        has_support = self.supports.min() > MIN_SIDE_SUPPORT and self.supports.mean() > MIN_MEAN_SUPPORT
        return bool(has_support and np.abs(ratios - 1).max() < ASPECT_TOLERANCE)

    @property
    def score(self) -> float:
        """Edge support weighted by size, because printing on the card can form a smaller rectangle."""
        return float(self.supports.prod() * np.prod(np.linalg.norm(self.corners[:2] - self.corners[2:], axis=1)))


def _fit_outline(sample_colours: ColourSampler, box: _Box, pixel_mm: float) -> Outline:
    """Fit each side as the line with the most edge points near the corresponding side of `box`."""
    offsets, sides, supports, lines = np.arange(-EDGE_RANGE_MM, EDGE_RANGE_MM, pixel_mm / 4), [], [], []
    tolerance = max(INLIER_PIXELS * pixel_mm, INLIER_MM)
    for normal in SIDE_NORMALS:
        distance, length = np.abs([normal, normal[::-1]]) @ box.size / 2
        outward = make_rotation_2d(box.roll) @ normal
        positions, tangent = np.linspace(-1, 1, 80) * (length - CORNER_RADIUS_MM - 1), outward[::-1] * [-1, 1]
        side_points = box.centre + distance * outward + positions[:, None] * tangent
        colours = sample_colours(side_points[:, None] + offsets[:, None] * outward)
        gradients = gaussian_filter(colours, (2.5, 2.5, 0), order=(0, 1, 0), mode="nearest")
        contrast = 8 * np.linalg.norm(gradients, axis=2)
        peaks = (contrast > WEAK_EDGE) & (contrast == maximum_filter1d(contrast, 7, axis=1))
        rows, columns = np.nonzero(peaks[:, 1:-1])
        before, peak, after = (contrast[rows, columns + shift] for shift in range(3))
        edge_offsets = offsets[columns + 1] + pixel_mm / 8 * (after - before) / (2 * peak - before - after + 1e-9)
        # Hough transform, with votes weighted by edge contrast.
        tilts, votes = np.linspace(-0.07, 0.07, 57), peak / (peak + STRONG_EDGE)
        intercepts = edge_offsets - tilts[:, None] * positions[rows]
        bins = np.round(intercepts / tolerance * 2).astype(int) + len(offsets) * 2
        histograms = [np.bincount(tilt_bins, votes, 4 * len(offsets)) for tilt_bins in bins]
        accumulator = uniform_filter1d(histograms, 3, axis=1)
        tilt, offset_bin = np.unravel_index(accumulator.argmax(), accumulator.shape)
        line = np.array([tilts[tilt], (offset_bin - 2 * len(offsets)) * tolerance / 2])
        for _ in range(3):
            inliers = np.abs(edge_offsets - np.polyval(line, positions[rows])) < tolerance
            line = np.polyfit(positions[rows][inliers], edge_offsets[inliers], 1) if len({*rows[inliers]}) > 8 else line
        rows, columns = rows[inliers], columns[inliers]
        sides.append(side_points[rows] + edge_offsets[inliers, None] * outward)
        supports.append(_compute_edge_support(rows, gradients[rows, columns + 1], len(positions)))
        line_normal = outward - line[0] * tangent
        lines.append(np.r_[line_normal, -line_normal @ box.centre - distance - line[1]])
    intersections = np.cross(np.array(lines)[[0, 2, 1, 3]], np.array(lines)[[2, 1, 3, 0]])
    return Outline(sides, np.array(supports), intersections[:, :2] / intersections[:, 2:])


def _compute_edge_support(rows: Indices, gradients: Array, sample_count: int) -> float:
    """Return the fraction of a side whose colour gradients agree with their neighbours. Gradients in hair do not."""
    directions = np.zeros((sample_count, 3))
    directions[rows] = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
    local_mean = gaussian_filter1d(directions, 5, axis=0)
    return float((directions * local_mean).sum(axis=1).clip(min=0).mean())
