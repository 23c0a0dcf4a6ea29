"""Filtered versions of a batch's images, computed on first use and cached."""

from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from h3dnet.fitting.filters import PyramidLevel, Stack, blur_images, downsample_images, upsample_images
from h3dnet.geometry.regions import compute_mask_sdf
from h3dnet.io.colour import BLACK_LEVEL, LUMA
from h3dnet.runs.threads import Memo, parallel_map

INPAINT_MM = 1.0


class ImagePyramid:
    def __init__(self, colours: Float[Tensor, "view 3 height width"], masks: Stack, pixel_mm: Tensor) -> None:
        self._colours, self._masks, self._pixel_mm = colours, masks, pixel_mm
        self.clear_cache()

    def clear_cache(self) -> None:
        self._cache = Memo()

    def select_views(self, views: slice) -> "ImagePyramid":
        pyramid = ImagePyramid(self._colours[views], self._masks[views], self._pixel_mm[views])
        pyramid.mask_distances = self.mask_distances._replace(cells=self.mask_distances.cells[views])
        return pyramid

    def get_brightness(self, blur_mm: float) -> PyramidLevel:
        """Return blurred log luma, to which the background does not contribute."""
        return self._cache.get_or_compute(("brightness", blur_mm), lambda: self._blur_luma(blur_mm))

    def get_texture(self, fine_mm: float, coarse_mm: float, saturation: float) -> PyramidLevel:
        """Return a difference of Gaussians of the log luma, compressed to [-1, 1]."""

        def compute_texture() -> PyramidLevel:
            fine, side = self._blur_luma(fine_mm)
            return PyramidLevel(fine.sub_(self._blur_luma(coarse_mm, side).cells).div_(saturation).tanh_(), side)

        return self._cache.get_or_compute(("texture", fine_mm, coarse_mm, saturation), compute_texture)

    @cached_property
    def mask_distances(self) -> PyramidLevel:
        """Signed distance to each mask's boundary in mm at the head, negative inside, accurate to about a pixel."""
        distances = parallel_map(compute_mask_sdf, (downsample_images(self._masks, 2) > 0.5).cpu().numpy())
        return PyramidLevel(2 * self._pixel_mm[:, None, None] * self._masks.new_tensor(np.stack(distances)), 2)

    def _blur_luma(self, blur_mm: float, side: int | None = None) -> PyramidLevel:
        sigmas = blur_mm / self._pixel_mm
        # A wide blur runs on a coarser level. Downsampling and bilinear sampling contribute a variance of 0.25.
        side = side or 2 ** int((sigmas.min() / 1.2).clamp(min=1).log2())
        sigmas = ((sigmas / side).square() - 0.25 * (side > 1)).sqrt()
        return PyramidLevel(blur_images(self._get_luma(side), sigmas), side)

    def _get_luma(self, side: int) -> Stack:
        if side == 1:
            return self._cache.get_or_compute(("luma", 1), self._compute_luma)
        return self._cache.get_or_compute(("luma", side), lambda: downsample_images(self._get_luma(side // 2), 2))

    def _compute_luma(self) -> Stack:
        """Return log luma, extrapolated from the interior of each mask to its boundary and beyond."""
        lumas, side = torch.empty_like(self._masks), max(round(INPAINT_MM / float(self._pixel_mm.mean())), 1)
        for view, ((red, green, blue), luma) in enumerate(zip(self._colours, lumas.split(1), strict=True)):
            torch.mul(red[None], LUMA[0], out=luma).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])
            distances = upsample_images(self.mask_distances.cells[view, None], 2, luma.shape)
            interior = distances < -1.5 * self._pixel_mm[view].clamp(min=0.6)
            weights, luma, sigma = interior.float().add_(1e-4), luma.add_(BLACK_LEVEL).log_(), luma.new_ones(1)
            sums, counts = (blur_images(downsample_images(stack, side), sigma) for stack in (weights * luma, weights))
            torch.where(interior, luma, upsample_images(sums / counts, side, luma.shape), out=luma)
        return lumas
