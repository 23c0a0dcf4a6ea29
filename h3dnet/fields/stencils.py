"""Warp kernels for quadratic B-splines."""

import warp as wp

from h3dnet.runs.kernels import define_kernel

GRAIN_SIZE = 1 << 15
SECOND_DERIVATIVES = wp.vec3(1.0, -2.0, 1.0)
INDEX_MASK = 0xFFFF  # Masking an index lets the compiler prove that it is non-negative.


@wp.struct
class GridFrame:
    origin: wp.vec3
    cells_per_mm: float
    is_local: bool  # Outside the lattice, fields are zero if true, and clamped to the boundary value if false.


@wp.struct
class Stencil:
    """A point's 3 x 3 x 3 support: its lowest index, and per-axis basis weights and their derivatives (slopes)."""

    corner: wp.vec3i
    weights: wp.mat33
    slopes: wp.mat33
    scales: wp.vec3  # Cells per mm on each axis, or zero outside the lattice.


@wp.func
def locate_cell(position: float, count: int) -> tuple[int, float]:
    """Return the cell index and fractional offset of `position` for linear interpolation. Requires `count` >= 2."""
    max_position = float(count - 1)
    clamped = wp.where(position > 0.0, wp.where(position < max_position, position, max_position), 0.0)
    node = wp.min(int(clamped), count - 2) & INDEX_MASK
    return node, clamped - float(node)


@wp.func
def compute_stencil(point: wp.vec3, frame: GridFrame, shape: wp.vec3i) -> Stencil:
    corner, scales, weights, slopes = wp.vec3i(), wp.vec3(), wp.mat33(), wp.mat33()
    for axis in range(3):
        position, max_position = (point[axis] - frame.origin[axis]) * frame.cells_per_mm, float(shape[axis] - 2)
        clamped = wp.where(position > 1.0, wp.where(position < max_position, position, max_position), 1.0)
        corner[axis] = int(clamped - 0.5) & INDEX_MASK
        scales[axis] = wp.where(clamped == position, frame.cells_per_mm, 0.0)
        offset = clamped - float(corner[axis] + 1)
        left, right = offset - 0.5, offset + 0.5
        weights[axis] = wp.vec3(0.5 * left * left, 0.75 - offset * offset, 0.5 * right * right)
        slopes[axis] = scales[axis] * wp.vec3(left, -2.0 * offset, right)
    return Stencil(corner, weights, slopes, scales)  # type: ignore[call-arg]


@wp.func
def _locate_stencil(fields: wp.array4d[float], frame: GridFrame, point: wp.vec3) -> Stencil:
    return compute_stencil(point, frame, wp.vec3i(fields.shape[1], fields.shape[2], fields.shape[3]))


@wp.func
def _is_outside(stencil: Stencil, frame: GridFrame) -> bool:
    return frame.is_local and stencil.scales[0] * stencil.scales[1] * stencil.scales[2] == 0.0


@wp.func
def _sum_taps(fields: wp.array4d[float], field: int, low: wp.vec3i, x: wp.vec3, y: wp.vec3, z: wp.vec3) -> float:
    planes = wp.vec3()
    for a in range(3):
        rows = wp.vec3()
        for b in range(3):
            i, j, k = low[0] + a, low[1] + b, low[2]
            rows[b] = wp.dot(z, wp.vec3(fields[field, i, j, k], fields[field, i, j, k + 1], fields[field, i, j, k + 2]))
        planes[a] = wp.dot(y, rows)
    return wp.dot(x, planes)


@wp.func
def compute_jet_row(weights: wp.mat33, slopes: wp.mat33, a: int, b: int, jet: wp.vec4) -> wp.vec3:
    """Return the contribution of `jet` (a value and a gradient) to row (`a`, `b`) of a point's coefficients."""
    xy_weight = weights[0, a] * weights[1, b]
    xy_term = xy_weight * jet[0] + slopes[0, a] * weights[1, b] * jet[1] + weights[0, a] * slopes[1, b] * jet[2]
    return xy_term * weights[2] + xy_weight * jet[3] * slopes[2]


@define_kernel(GRAIN_SIZE)
def sample_values(
    start: int, fields: wp.array4d[float], frame: GridFrame, points: wp.array[wp.vec3], values: wp.array2d[float]
) -> None:
    index = start + wp.tid()
    stencil = _locate_stencil(fields, frame, points[index])
    if _is_outside(stencil, frame):
        return
    x, y, z = stencil.weights[0], stencil.weights[1], stencil.weights[2]
    for field in range(fields.shape[0]):
        values[field, index] = _sum_taps(fields, field, stencil.corner, x, y, z)


@define_kernel(GRAIN_SIZE // 2)
def sample_jets(
    start: int,
    fields: wp.array4d[float],
    frame: GridFrame,
    points: wp.array[wp.vec3],
    values: wp.array2d[float],
    gradients: wp.array2d[wp.vec3],
) -> None:
    index = start + wp.tid()
    stencil = _locate_stencil(fields, frame, points[index])
    if _is_outside(stencil, frame):
        return
    x, y, z = stencil.weights[0], stencil.weights[1], stencil.weights[2]
    for field in range(fields.shape[0]):
        value = _sum_taps(fields, field, stencil.corner, x, y, z)
        gradients[field, index] = wp.vec3(
            _sum_taps(fields, field, stencil.corner, stencil.slopes[0], y, z),
            _sum_taps(fields, field, stencil.corner, x, stencil.slopes[1], z),
            _sum_taps(fields, field, stencil.corner, x, y, stencil.slopes[2]),
        )
        values[field, index] = value


@define_kernel(GRAIN_SIZE // 4)
def sample_hessians(
    start: int, fields: wp.array4d[float], frame: GridFrame, points: wp.array[wp.vec3], hessians: wp.array2d[wp.mat33]
) -> None:
    index = start + wp.tid()
    stencil = _locate_stencil(fields, frame, points[index])
    if _is_outside(stencil, frame):
        return
    for entry in range(9 * fields.shape[0]):
        field, row, column = entry // 9, entry // 3 % 3, entry % 3
        factors = wp.mat33(stencil.weights)  # Copy, or the writes below would modify stencil.weights.
        curvatures = stencil.scales[row] * stencil.scales[row] * SECOND_DERIVATIVES
        factors[row] = stencil.slopes[row]
        factors[column] = wp.where(row == column, curvatures, stencil.slopes[column])
        value = _sum_taps(fields, field, stencil.corner, factors[0], factors[1], factors[2])
        hessians[field, index][row, column] = value


@define_kernel(None)
def splat_jets(
    start: int, fields: wp.array4d[float], frame: GridFrame, points: wp.array[wp.vec3], jets: wp.array2d[wp.vec4]
) -> None:
    """Apply the transpose of `sample_jets`, with one thread per point and field."""
    thread = start + wp.tid()
    index, field = thread // fields.shape[0], thread % fields.shape[0]
    stencil, jet = _locate_stencil(fields, frame, points[index]), jets[field, index]
    if _is_outside(stencil, frame):
        return
    corner = stencil.corner
    for a in range(3):
        for b in range(3):
            row = compute_jet_row(stencil.weights, stencil.slopes, a, b, jet)
            for c in range(3):
                wp.atomic_add(fields, field, corner[0] + a, corner[1] + b, corner[2] + c, row[c])


@define_kernel(GRAIN_SIZE)
def compute_taps(
    start: int,
    shape: wp.vec3i,
    frame: GridFrame,
    points: wp.array[wp.vec3],
    rows: wp.array2d[int],
    weights: wp.array[wp.mat33],
    slopes: wp.array[wp.mat33],
) -> None:
    index = start + wp.tid()
    stencil = compute_stencil(points[index], frame, shape)
    weights[index] = stencil.weights
    slopes[index] = stencil.slopes
    corner = stencil.corner
    for row in range(9):
        rows[index, row] = ((corner[0] + row // 3) * shape[1] + corner[1] + row % 3) * shape[2] + corner[2]
