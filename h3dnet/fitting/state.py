"""Everything that a fit estimates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from h3dnet.fields.volume import Volume
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.tracks import Tracks
from h3dnet.prior.shape_model import ShapeModel
from h3dnet.runs.tensor_files import collect_state, restore_state


@dataclass(frozen=True)
class FitState:
    """A step returns a new state. Only the parameters of `shape`, an `nn.Module`, are updated in place."""

    shape: ShapeModel
    views: PosedViews
    visual_hull: Volume
    tracks: Tracks
    skin_free_space: Volume | None = None
    """Rises from 0 to 1 where a surface would occlude skin that is visible in some view."""

    def state_dict(self) -> dict[str, Tensor]:
        tensors = {f"tracks.{name}": tensor for name, tensor in self.tracks._asdict().items()}
        tensors |= {"motion": self.views.motion.coefficients} if self.views.motion else {}
        return collect_state(self.shape) | tensors | {"cameras": self.views.parameters.camera_model.offsets}

    def restore_tensors(self, tensors: Mapping[str, Tensor]) -> "FitState":
        device, model, motion = self.views.device, self.views.parameters.camera_model, self.views.motion
        restore_state(tensors, self.shape)
        self.shape.apply_update(torch.zeros_like(self.shape.latents))
        model = replace(model, updated_offsets=tensors["cameras"].to(device))
        motion = motion and replace(motion, coefficients=tensors["motion"].to(device))
        tracks = Tracks(*(tensors[f"tracks.{key}"].to(device) for key in Tracks._fields))
        return replace(self, views=self.views.replace_parameters(camera_model=model, motion=motion), tracks=tracks)
