"""`samples.views`: the public interface to a fit's views, in the scene's own pixel coordinates."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import grid_sample

from h3dnet.errors import InputError
from h3dnet.fitting.filters import sample_stack
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.cameras import Cameras
from h3dnet.prior.shape_model import Points


@dataclass(frozen=True)
class SceneViews:
    _views: PosedViews

    def __len__(self) -> int:
        return len(self._views)

    @property
    def numbers(self) -> list[int]:
        return list(self._views.observations.scene.views)

    @property
    def cues(self) -> Collection[str]:
        return self._views.observations.scene.cues.keys()

    @property
    def cameras(self) -> Cameras:
        return self._views.get_uncropped_cameras().to(self._views.device, torch.float32)

    def project(self, points: Points) -> tuple[Float[Tensor, "view n 2"], Float[Tensor, "view n"]]:
        """Return the pixels and depths of points on the rest shape, under each view's motion and refined camera."""
        return self.cameras.project_points(self._views.apply_motion(points))

    @torch.no_grad()
    def sample(self, name: str, points: Points) -> Float[Tensor, "view n channel"]:
        """Interpolate "image", "mask" or a cue at the projections of `points`. Missing values are NaN."""
        batch, images = self._views.batch, self._views.observations.scene.images
        sizes = points.new_tensor([image.shape[1::-1] for image in images])
        grids = (2 * self.project(points)[0] + 1) / sizes[:, None] - 1
        if name in self.cues:
            maps = zip(batch.cues[name], grids[:, None, None], strict=True)
            rows = [grid_sample(cue[None], grid, "bilinear", "border", False)[:, :, 0] for cue, grid in maps]
            values = torch.cat(rows)
        elif channels := {"image": batch.colours.unbind(dim=1), "mask": [batch.masks]}.get(name):
            pixels = self._views.project_points(points)[0]
            views = torch.arange(len(self), device=points.device)[:, None].expand(pixels.shape[:2])
            values = torch.cat([sample_stack(channel, views, pixels[:, :, None]) for channel in channels], dim=2).mT
        else:
            raise InputError(f"A loss samples the cue {name!r}, but the scene's cues are {sorted(self.cues)}.")
        return values.mT.masked_fill(grids.abs().amax(dim=2, keepdim=True) > 1, torch.nan)
