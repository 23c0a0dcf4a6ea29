"""The head prior: an SDF MLP with a latent code.

The MLP maps a point and a code to a warp into a canonical head, and to the distance of a cover (hair,
beard, clothes) over that head. Its last layer is linear in the code, so a fit can take Newton steps on
the code, and the warp transfers landmarks from the canonical head to any other head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from h3dnet.fields.sdf import Decoder, Sdf, evaluate_sdf
from h3dnet.fields.spline import Spline, blur_grid
from h3dnet.geometry.arrays import smooth_min, smoothstep
from h3dnet.geometry.head_frame import BOUNDS, EYES_BOX, FEATURES_BOX
from h3dnet.runs.devices import get_fast_dtype

OUTPUT_COUNT, COVER_CHANNEL = 5, 3  # Output channels: 0 to 2 are the warp, 3 is the cover and 4 is eyelid closure.
OUTPUT_MM = 10.0  # Millimetres per unit of MLP output.
COVER_DEPTH_MM = 10.0  # The cover's depth below exposed skin.
COVER_BLEND_MM = 4.0


@dataclass
class HeadSize:
    code: int
    width: int
    depth: int
    frequencies: int
    coarse_cell_mm: float
    fine_cell_mm: float
    expression: int = 0
    cover: int = 0
    """The last `cover` code dimensions affect only the cover, and the preceding `expression` only the expression."""

    @property
    def expression_code(self) -> slice:
        return slice(self.code - self.cover - self.expression, self.code - self.cover)

    @property
    def cover_code(self) -> slice:
        return slice(self.code - self.cover, self.code)


class Layers(NamedTuple):
    """The canonical positions of query points, and their signed distances to the skin and the cover."""

    canonical_points: Float[Tensor, "*n 3"]
    skin: Float[Tensor, " *n"]
    cover: Float[Tensor, " *n"]

    @property
    def distances(self) -> Float[Tensor, " *n"]:
        return smooth_min(self.skin, self.cover, COVER_BLEND_MM)


def invert_warp(warp: Callable[[Tensor], Tensor], targets: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
    """Solve `points + warp(points) = targets` by damped fixed-point iteration."""
    points = targets
    for _ in range(8):
        points = points + 0.8 * (targets - points - warp(points))
    return points


class HeadNetwork(Decoder):
    kind = "warp"

    def __init__(self, size: HeadSize) -> None:
        super().__init__()
        self.size, self._ear_cache = size, dict[object, tuple[Tensor, Tensor]]()
        self._modes_cache: tuple[object, Tensor, Tensor] | None = None
        self.coarse = Spline(BOUNDS, size.coarse_cell_mm)
        self.fine = Spline(FEATURES_BOX, size.fine_cell_mm, local=True)
        self.eyelids = Spline(EYES_BOX, size.fine_cell_mm, local=True)
        wavelengths = torch.logspace(2.8, 1.5, size.frequencies)
        self.waves = nn.Parameter(nn.functional.normalize(torch.randn(3, size.frequencies), dim=0) * 628 / wavelengths)
        widths = [3 + 2 * size.frequencies] + [size.width] * size.depth
        self.trunk = nn.ModuleList(nn.Linear(fan_in, fan_out) for fan_in, fan_out in pairwise(widths))
        self.mean = nn.Parameter(torch.zeros(size.width + 1, OUTPUT_COUNT))
        self.modes = nn.Parameter(torch.zeros(size.code, size.width + 1, OUTPUT_COUNT))

    def compute_features(self, points: Float[Tensor, "*n 3"]) -> Float[Tensor, "*n feature"]:
        scaled = points / 100
        phases = scaled @ self.waves
        hidden = torch.cat([scaled, phases.sin(), phases.cos()], dim=-1)
        for layer in self.trunk:
            hidden = nn.functional.silu(layer(hidden))
        return nn.functional.pad(hidden, (0, 1), value=1.0)

    def compute_readout(self, codes: Float[Tensor, "*head code"]) -> Float[Tensor, "*head feature output"]:
        """Return the last layer's weights for each of `codes`."""
        return OUTPUT_MM * (self.mean + torch.tensordot(codes, self.modes, dims=1))

    def compute_layers(self, points: Float[Tensor, "*n 3"], outputs: Float[Tensor, "*n output"]) -> Layers:
        """Apply the MLP's outputs, `compute_features(points) @ compute_readout(code)`, to the canonical head."""
        warped = points + outputs[..., :3]
        grids = self.coarse, self.fine, self.eyelids
        coarse, fine, eyelids = (grid(warped.reshape(-1, 3)).view(warped.shape[:-1]) for grid in grids)
        # A smooth warp cannot close the eyes, so closure adds a separate grid.
        skin = coarse + fine + eyelids * outputs[..., 4] / OUTPUT_MM
        return Layers(warped, skin, coarse + COVER_DEPTH_MM + outputs[..., COVER_CHANNEL])

    def forward(self, points: Float[Tensor, "*head n 3"], codes: Float[Tensor, "*head code"]) -> Layers:
        return self.compute_layers(points, self.compute_features(points) @ self.compute_readout(codes))

    def distances(self, points: Float[Tensor, "*head n 3"], codes: Float[Tensor, "*head code"]) -> Tensor:
        return self(points, codes).distances

    @torch.no_grad()
    def linearise_sdf(self, points: Float[Tensor, "n 3"], code: Tensor) -> tuple[Tensor, Float[Tensor, "n code"]]:
        features = self.compute_features(points)
        outputs = (features @ self.compute_readout(code)).requires_grad_()
        with torch.enable_grad():
            distances = self.compute_layers(points, outputs).distances
            (gradients,) = torch.autograd.grad(distances.sum(), outputs)
        return distances.detach(), self.compute_code_jacobian(features, gradients)

    def compute_code_jacobian(
        self, features: Float[Tensor, "n feature"], output_gradients: Float[Tensor, "n output"]
    ) -> Float[Tensor, "n code"]:
        """Return d(value)/d(code) by the chain rule, where `output_gradients` is d(value)/d(outputs)."""
        shared, cover = self._get_cached_modes(get_fast_dtype(features.device))
        gradients, features = (OUTPUT_MM * output_gradients).to(shared), features.to(shared)
        products = gradients[:, :, None] * features[:, None]
        return torch.cat([products.flatten(1) @ shared, products[:, COVER_CHANNEL] @ cover], dim=1).float()

    def _get_cached_modes(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the cached modes that affect all outputs, and the modes that affect only the cover."""
        key, cached = (dtype, self.modes.data_ptr(), self.modes._version), self._modes_cache
        if not cached or cached[0] != key:
            shared, cover = self.modes.detach().to(dtype).permute(2, 1, 0).tensor_split([self.size.cover_code.start], 2)
            self._modes_cache = cached = key, shared.flatten(0, 1).contiguous(), cover[COVER_CHANNEL].contiguous()
        return cached[1:]

    def find_ear_interior(self, min_abs_x_mm: float, min_offset_mm: float, core_mm: float) -> tuple[Tensor, Tensor]:
        """Return points deeper than `core_mm` inside the canonical ears, and their depths."""
        if (key := (min_abs_x_mm, min_offset_mm, core_mm)) not in self._ear_cache:
            nodes = self.fine.box.lattice(2 * self.fine.cell, self.mean.device).view(-1, 3)
            nodes = nodes[(nodes[:, 0].abs() > min_abs_x_mm) & self.fine.box.contains_points(nodes)]
            nodes = nodes[evaluate_sdf(self.coarse, nodes) > min_offset_mm]
            depths = -evaluate_sdf(self.coarse, nodes) - evaluate_sdf(self.fine, nodes)
            self._ear_cache[key] = nodes[depths > core_mm], depths[depths > core_mm]
        return self._ear_cache[key]

    @torch.no_grad()
    def set_canonical(self, sdf: Sdf) -> None:
        """Store `sdf` as the canonical head. The coarse grid, the cover's base, is blurred over the face and ears."""
        nodes = self.coarse.compute_nodes()
        exact = evaluate_sdf(sdf, nodes)
        blur_weights = smoothstep(FEATURES_BOX.compute_inner_distance(nodes), 8, 24)
        blended = torch.lerp(exact, blur_grid(exact, 8 / self.coarse.cell), blur_weights)
        self.coarse.coefficients.copy_(Spline.prefilter_coefficients(blended))
        nodes = self.fine.compute_nodes()
        coarse = evaluate_sdf(self.coarse, nodes)
        weights = smoothstep(FEATURES_BOX.compute_inner_distance(nodes), 0, 8) * smoothstep(coarse.abs(), 24, 14)
        detail, in_band = torch.zeros_like(coarse), weights > 0
        detail[in_band] = evaluate_sdf(sdf, nodes[in_band]) - coarse[in_band]
        self.fine.coefficients.copy_(detail * weights)  # Not prefiltered: the slight blur anti-aliases creases.
        nodes = self.eyelids.compute_nodes()
        skin = evaluate_sdf(self.coarse, nodes) + evaluate_sdf(self.fine, nodes)
        high_pass = skin - blur_grid(skin, 3 / self.eyelids.cell)
        self.eyelids.coefficients.copy_(high_pass * smoothstep(EYES_BOX.compute_inner_distance(nodes), 3, 9))

    @torch.no_grad()
    def smooth_eyelids(self) -> None:
        """Remove training noise from the eyelid grid, which eyelid closure would amplify."""
        falloff = smoothstep(EYES_BOX.compute_inner_distance(self.eyelids.compute_nodes()), 1, 7)
        self.eyelids.coefficients.copy_(falloff * blur_grid(self.eyelids.coefficients.detach(), 0.7))
        self.eyelids.clear_boundary()
