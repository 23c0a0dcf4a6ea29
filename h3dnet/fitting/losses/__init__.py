"""Loss base classes. A loss is a dataclass of settings that is called with one step's samples."""

from dataclasses import dataclass

from torch import Tensor

from h3dnet.fitting.pixel_samples import PixelSamples
from h3dnet.fitting.readings import Quadratic, Residuals
from h3dnet.fitting.surface_samples import SurfaceSamples

__all__ = ["PixelLoss", "PixelSamples", "Residuals", "SurfaceLoss", "SurfaceSamples"]


@dataclass
class SurfaceLoss:
    """A least-squares loss for Gauss-Newton. Returns None in steps where it is inactive."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | Quadratic | None:
        raise NotImplementedError


@dataclass
class PixelLoss:
    """A scalar loss for Adam."""

    def __call__(self, samples: PixelSamples) -> Tensor | None:
        raise NotImplementedError
