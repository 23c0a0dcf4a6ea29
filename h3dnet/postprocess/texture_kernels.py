"""Texture baking kernels. `sums` holds each sample's weighted RGB sum and total weight."""

import warp as wp

from h3dnet.fields.stencils import locate_cell
from h3dnet.runs.kernels import define_kernel

GRAIN_SIZE = 1 << 15


@wp.func
def _blend_corners(corners: wp.array2d[int], weights: wp.array2d[float], values: wp.array[wp.vec4], n: int) -> wp.vec4:
    """Interpolate `values` at sample `n`. Negative `weights`, at chart borders, are clamped to avoid extrapolation."""
    total, weight_sum = wp.vec4(), float(0)
    for corner in range(corners.shape[1]):
        weight = wp.max(weights[n, corner], 0.0)
        total += weight * values[corners[n, corner]]
        weight_sum += weight
    return total / weight_sum


@define_kernel(GRAIN_SIZE)
def accumulate_image(
    start: int,
    corners: wp.array2d[int],
    weights: wp.array2d[float],
    image: wp.array2d[wp.vec3ub],
    pixels: wp.array[wp.vec2],
    factors: wp.array[wp.vec4],
    sums: wp.array[wp.vec4],
) -> None:
    n = start + wp.tid()
    factor, pixel = _blend_corners(corners, weights, factors, n), wp.vec2()
    if factor[3] > 0.0:
        for corner in range(corners.shape[1]):
            pixel += weights[n, corner] * pixels[corners[n, corner]]
        row, y = locate_cell(pixel[1], image.shape[0])
        column, x = locate_cell(pixel[0], image.shape[1])
        upper = wp.lerp(wp.vec3(image[row, column]), wp.vec3(image[row, column + 1]), x)
        lower = wp.lerp(wp.vec3(image[row + 1, column]), wp.vec3(image[row + 1, column + 1]), x)
        colour = wp.lerp(upper, lower, y) / 255.0
        sums[n] = sums[n] + wp.cw_mul(factor, wp.vec4(colour[0], colour[1], colour[2], 1.0))


@define_kernel(GRAIN_SIZE)
def resolve_colours(
    start: int,
    corners: wp.array2d[int],
    weights: wp.array2d[float],
    fallbacks: wp.array[wp.vec4],
    ramp: wp.vec2,
    sums: wp.array[wp.vec4],
) -> None:
    """Normalise `sums` in place and blend with `fallbacks` (RGB, visibility) as visibility falls through `ramp`."""
    n = start + wp.tid()
    fallback = _blend_corners(corners, weights, fallbacks, n)
    sums[n] = wp.lerp(fallback, sums[n] / wp.max(sums[n][3], 1e-20), wp.smoothstep(ramp[0], ramp[1], fallback[3]))
