"""Array type aliases, and smooth CSG operations for NumPy arrays and torch tensors."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[np.floating[Any]]
Indices = NDArray[np.int64]
ImageArray = NDArray[np.uint8]
BoolMask = NDArray[np.bool_]


def smoothstep[Values: (Array, Tensor)](values: Values, start: float, end: float) -> Values:
    """Interpolate from 0 at `start` to 1 at `end`, with zero derivative at both."""
    ramp = ((values - start) / (end - start)).clip(0, 1)
    return ramp * ramp * (3 - 2 * ramp)


def smooth_min[Values: (Array, Tensor)](a: Values, b: Values, width: float) -> Values:
    """Return the smooth union of the SDFs `a` and `b`, which is exact where they differ by more than `width`."""
    difference = abs(a - b)
    overlap = (width - difference).clip(0, None)
    return (a + b - difference) / 2 - overlap * overlap / (4 * width)


def smooth_max[Values: (Array, Tensor)](a: Values, b: Values, width: float) -> Values:
    return -smooth_min(-a, -b, width)
