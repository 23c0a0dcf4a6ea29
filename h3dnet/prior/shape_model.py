"""The interface of fitted shape models. Points and distances are in the head frame, in mm."""

import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from h3dnet.errors import InputError
from h3dnet.fields.head import invert_warp
from h3dnet.fields.marching_cubes import HEAD_STRETCH, extract_mesh
from h3dnet.fields.sdf import Sdf
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.head_frame import BOUNDS, clip_below_shoulders
from h3dnet.geometry.surface import Surface
from h3dnet.prior.detail import Detail
from h3dnet.runs.settings import parse_config, resolve_target

MAX_SEALS = 16
SHAPE_CLASSES: "dict[str, dict[str, type[ShapeModel]]]" = {}
"""Every imported subclass of `ShapeModel`, by registered name and then by module."""

Points = Float[Tensor, "n 3"]
ViewIndices = Int[Tensor, " n"] | None
"""View index of each point, for a shape that differs between views. None selects the rest pose."""


class ShapeModel(nn.Module):
    """An SDF with three parameter groups: `latents`, `detail`, and other weights, which only Adam optimises."""

    has_warp = False
    """Whether `to_canonical` is accurate enough to transfer landmarks."""
    has_cover = False
    """Whether `above_skin` differs from `distances`."""
    feature_count = 0

    @dataclass
    class Settings:
        pass

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        SHAPE_CLASSES.setdefault(get_registered_name(cls), {})[cls.__module__] = cls

    def __init__(self, network: Any, settings: Any, latents: int = 0) -> None:
        """`network` is a private copy of the prior's network, and `latents` is the number of latents."""
        super().__init__()
        self.network, self.settings = network, settings
        self.latents = nn.Parameter(torch.zeros(latents))
        """Standard normal a priori. During linearisation the tensor has one row per point."""
        self.detail: Detail | None = None

    def distances(self, points: Points, views: ViewIndices = None) -> Float[Tensor, " n"]:
        """Return the signed distances at `points`, without `detail`."""
        raise NotImplementedError

    def sdf(self, points: Points, views: ViewIndices = None) -> Float[Tensor, " n"]:
        distances = self.distances(points, views)
        return self.detail(points, distances) if self.detail else distances

    def compute_sdf_and_features(self, points: Points) -> tuple[Tensor, Tensor]:
        return self.sdf(points), points[:, :0]

    def above_skin(self, points: Points) -> Float[Tensor, " n"]:
        """Return the signed distance to the skin under any hair and clothes."""
        return self.distances(points)

    def expression_modes(self, points: Points) -> Float[Tensor, "n 3 mode"]:
        """Return the displacement of `points` per unit of each `expression` coefficient."""
        return points.new_zeros(len(points), 3, 0)

    @property
    def expression(self) -> Float[Tensor, " mode"]:
        """Expression coefficients, as a writable view of `latents`. Zero is neutral."""
        return self.latents.data[:0]

    def linearise_cover(self, points: Points) -> tuple[Tensor, Float[Tensor, "n latent"]] | None:
        """Return the height of hair and clothes above the skin and its latent Jacobian, or None if not modelled."""
        return None

    def to_canonical(self, points: Points, views: ViewIndices = None) -> Points:
        return points

    @torch.no_grad()
    def from_canonical(self, canonical: Points, views: ViewIndices = None) -> Points:
        return invert_warp(lambda points: self.to_canonical(points, views) - points, canonical)

    @torch.enable_grad()
    def linearise(self, points: Points, views: ViewIndices, hair: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the SDF, its gradient and its latent Jacobian. Where `hair` is 1, differentiate the hair layer."""
        distances, latents = self._call_per_point("sdf", points.requires_grad_(), views)
        gradients, jacobian = torch.autograd.grad(distances.sum(), [points, latents], materialize_grads=True)
        return distances.detach(), gradients, jacobian

    @torch.enable_grad()
    def linearise_warp(self, points: Points, views: ViewIndices) -> tuple[Points, Float[Tensor, "n 3 latent"]]:
        """Return `to_canonical(points, views)` and its latent Jacobian."""
        warped, latents = self._call_per_point("to_canonical", points.detach().requires_grad_(), views)
        sums = (axis.sum() for axis in warped.T)
        rows = [torch.autograd.grad(total, latents, retain_graph=True, materialize_grads=True)[0] for total in sums]
        return warped.detach(), torch.stack(rows, dim=1)

    def _call_per_point(self, method_name: str, points: Points, views: ViewIndices) -> tuple[Tensor, Tensor]:
        """Call `method_name` with one copy of the latents per point, so one backward pass gives the Jacobian."""
        expected, clone = getattr(self, method_name)(points.detach(), views), copy(self)  # Other threads read self.
        clone._parameters = self._parameters | {"latents": nn.Parameter(self.latents.expand(len(points), -1))}
        with suppress(RuntimeError, IndexError):
            if (actual := getattr(clone, method_name)(points, views)).allclose(expected, atol=0.01, equal_nan=True):
                return actual, clone.latents
        raise InputError(f"{type(self).__name__} must accept latents with a row for each point: index as [..., 0].")

    @torch.no_grad()
    def apply_update(self, step: Float[Tensor, " latent"]) -> None:
        self.latents.add_(step)

    @property
    def upright_from_head(self) -> Array:
        """The 4x4 transform that removes the fitted pose."""
        return np.eye(4)

    def build_mesh(self, cell_mm: float) -> Surface:
        return extract_head_mesh(self.sdf, cell_mm, self.latents.device)


def get_registered_name(shape_class: type[ShapeModel]) -> str:
    """Return the name that field.safetensors stores: `warped_head` if builtin, otherwise `package:ClassName`."""
    package, name = shape_class.__module__.partition(".")[0], shape_class.__name__
    return re.sub(r"\B([A-Z])", r"_\1", name).lower() if package == "h3dnet" else f"{package}:{name}"


def extract_head_mesh(sdf: Sdf, cell_mm: float, device: torch.device) -> Surface:
    """Extract a mesh without handles, closed below the shoulders and with larger cells there."""
    mesh = extract_mesh(clip_below_shoulders(sdf), BOUNDS, cell_mm, device, MAX_SEALS, HEAD_STRETCH)
    return Surface(mesh.vertices, mesh.faces)


def build_shape(config: Mapping[str, Any], network: nn.Module, device: torch.device) -> ShapeModel:
    """Instantiate the shape model that `config` describes, with a copy of `network` on `device`."""
    shape_class = resolve_target(ShapeModel, config, "method.field")
    settings = parse_config(shape_class.Settings, config, "method.field.")
    return shape_class(deepcopy(network).to(device), settings).to(device)
