"""Blurring, resampling and bilinear sampling of image stacks."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import warp as wp
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import interpolate

from h3dnet.fields.stencils import INDEX_MASK, locate_cell
from h3dnet.runs.devices import register_self_test
from h3dnet.runs.kernels import define_kernel

Stack = Float[Tensor, "view height width"]
Slots = Int[Tensor, "slot n"]
MIN_TILE, MAX_TILE = 32, 128
_PixelJacobian: Any = wp.types.matrix((2, 3), float)


class PyramidLevel(NamedTuple):
    """A stack with one cell per `side` x `side` pixels, sampled in full-resolution pixel coordinates."""

    cells: Stack
    side: int


def blur_images(stack: Float[Tensor, "view *channel height width"], sigmas: Float[Tensor, " view"]) -> Tensor:
    """Apply a Gaussian blur, renormalised at the image borders.

    Uses one matrix product per tile of rows and then of columns, which is many times faster than a convolution.
    """
    blurred, scratch = stack.new_empty(stack.shape), stack.new_empty(stack.shape[-2:])
    for view, sigma in enumerate(sigmas.tolist()):
        row_tiles, column_tiles = (_build_blur_tiles(length, sigma, stack.device) for length in stack.shape[-2:])
        sources, targets = (images[view].reshape(-1, *scratch.shape) for images in (stack, blurred))
        for source, target in zip(sources, targets, strict=True):
            for output_span, input_span, weights in row_tiles:
                torch.mm(weights, source[input_span], out=scratch[output_span])
            for output_span, input_span, weights in column_tiles:
                torch.mm(scratch[:, input_span], weights.T, out=target[:, output_span])
    return blurred


@lru_cache(64)
def _build_blur_tiles(length: int, sigma: float, device: torch.device) -> list[tuple[slice, slice, Tensor]]:
    radius = int(4 * sigma)
    side, tiles = min(max(MIN_TILE, 2 * radius), MAX_TILE), []
    offsets = torch.arange(-radius, side + radius, device=device) - torch.arange(side, device=device)[:, None]
    gaussian = (-((offsets / sigma).square() / 2).clamp(max=10)).exp() * (offsets.abs() <= radius)
    interior = gaussian / gaussian[0].sum()
    for start in range(0, length, side):
        low, high = max(start - radius, 0), min(start + side + radius, length)
        weights = interior[: length - start, low - start + radius : high - start + radius]
        weights = interior if weights.shape == interior.shape else weights / weights.sum(dim=1, keepdim=True)
        tiles.append((slice(start, start + side), slice(low, high), weights))
    return tiles


def downsample_images(stack: Float[Tensor, "view *channel height width"], factor: int) -> Tensor:
    if factor == 1:
        return stack
    output = stack.new_empty(*stack.shape[:-2], *(-(-length // factor) for length in stack.shape[-2:]))
    planes = (images if images.ndim == 4 else images[:, None] for images in (stack, output))
    _average_pool(len(stack) * output.shape[-2], factor, *planes)
    return output


def upsample_images(stack: Stack, factor: int, shape: Sequence[int]) -> Stack:
    upsampled = interpolate(stack[:, None], scale_factor=factor, mode="bilinear")[:, 0] if factor > 1 else stack
    return upsampled[:, : shape[-2], : shape[-1]]


def sample_stack(
    stack: Stack | PyramidLevel, views: Slots, pixels: Float[Tensor, "slot n sample 2"]
) -> Float[Tensor, "slot n sample"]:
    """Sample `stack` bilinearly at `pixels` in `views`, with edge replication."""
    values = pixels.new_empty(pixels.shape[:3])
    _sample_pixels(views.shape[1], *_get_cells_and_scale(stack), views, pixels, values)
    return values


def sample_patches(
    stack: Stack | PyramidLevel,
    views: Slots,
    pixels: Float[Tensor, "slot n 2"],
    jacobians: Float[Tensor, "slot n 2 3"],
    layout: Float[Tensor, "sample 3"],
) -> Float[Tensor, "slot n sample"]:
    """Sample `stack` at `pixels + jacobians @ layout`. A view index of -1 yields zeros."""
    values = pixels.new_zeros(*views.shape, len(layout))
    _sample_patches(views.shape[1], *_get_cells_and_scale(stack), views, pixels, jacobians, layout, values)
    return values


@register_self_test
def downsample_and_sample_image(values: Float[Tensor, "n 4"]) -> Float[Tensor, "1 n 1"]:
    view_indices = torch.zeros_like(values[None, :, 0]).long()
    images = PyramidLevel(downsample_images(values.view(1, -1, 16), 2), 2)
    return sample_stack(images, view_indices, 15 * values[None, :, None, :2])


def _get_cells_and_scale(stack: Stack | PyramidLevel) -> tuple[Stack, float]:
    return (stack.cells, 1 / stack.side) if isinstance(stack, PyramidLevel) else (stack, 1.0)


@wp.func
def _to_cells(pixel: wp.vec2, scale: float) -> wp.vec2:
    return scale * pixel + wp.vec2(0.5 * scale - 0.5)


@wp.func
def _read_bilinear(stack: wp.array3d[float], view: int, pixel: wp.vec2) -> float:
    row, y = locate_cell(pixel[1], stack.shape[1])
    column, x = locate_cell(pixel[0], stack.shape[2])
    upper = wp.lerp(stack[view, row, column], stack[view, row, column + 1], x)
    return wp.lerp(upper, wp.lerp(stack[view, row + 1, column], stack[view, row + 1, column + 1], x), y)


@define_kernel(1 << 15)
def _sample_pixels(
    first: int,
    stack: wp.array3d[float],
    scale: float,
    views: wp.array2d[wp.int64],
    pixels: wp.array3d[wp.vec2],
    values: wp.array3d[float],
) -> None:
    n = first + wp.tid()
    for slot in range(views.shape[0]):
        for sample in range(pixels.shape[2]):
            pixel = _to_cells(pixels[slot, n, sample], scale)
            values[slot, n, sample] = _read_bilinear(stack, int(views[slot, n]), pixel)


@define_kernel(512)
def _sample_patches(
    first: int,
    stack: wp.array3d[float],
    scale: float,
    views: wp.array2d[wp.int64],
    pixels: wp.array2d[wp.vec2],
    jacobians: wp.array2d[_PixelJacobian],
    layout: wp.array[wp.vec3],
    values: wp.array3d[float],
) -> None:
    n = first + wp.tid()
    for slot in range(views.shape[0]):
        view, pixel, jacobian = int(views[slot, n]), _to_cells(pixels[slot, n], scale), scale * jacobians[slot, n]
        if view >= 0:
            for sample in range(layout.shape[0]):
                values[slot, n, sample] = _read_bilinear(stack, view, pixel + jacobian @ layout[sample])


@define_kernel(128)
def _average_pool(first: int, factor: int, stack: wp.array4d[float], output: wp.array4d[float]) -> None:
    """One thread processes one output row of one view."""
    item = first + wp.tid()
    view, row = item // output.shape[2], item % output.shape[2]
    top = factor * row
    rows = wp.min(factor, stack.shape[2] - top)
    for channel in range(output.shape[1]):
        for column in range(output.shape[3]):
            left, total = factor * column, float(0)
            columns = wp.min(factor, stack.shape[3] - left)
            for y in range(rows):
                for x in range(columns):
                    total += stack[view, channel, (top + y) & INDEX_MASK, (left + x) & INDEX_MASK]
            output[view, channel, row, column] = total / float(rows * columns)
