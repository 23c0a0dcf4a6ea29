"""The default method's shape model: the frozen, baked prior with a pose and two latent codes."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from h3dnet.fields.baked import BakedMlp
from h3dnet.fields.head import COVER_CHANNEL, OUTPUT_MM, HeadNetwork, Layers, invert_warp
from h3dnet.geometry.arrays import Array, smooth_min, smoothstep
from h3dnet.geometry.head_frame import compute_non_face_weight, is_on_body
from h3dnet.geometry.transforms import make_similarity
from h3dnet.prior.shape_model import Points, ShapeModel, ViewIndices
from h3dnet.runs.settings import validate_ranges

POSE_SIZE = 7


class WarpedHead(ShapeModel):
    """The latents are a pose, a face code and a non-face code, so that unusual hair cannot distort the face."""

    has_warp = has_cover = True

    @dataclass
    class Settings(ShapeModel.Settings):
        lattice_mm: float
        pose_sigmas: tuple[float, float, float, float, float, float, float]
        """Sigmas of the rotation (radians) and translation (mm) on each axis, and of the log scale."""
        second_code_sigma: float
        """A larger value fits loose strands of hair, but also inflates the unobserved back of the head."""
        second_code_radii: tuple[float, float]
        """Range of face radii over which the blend changes from the first code to the second."""
        cover_blend_mm: float
        doubling_mm: float = math.inf
        """Distance from the face at which the lattice's cell size doubles."""

    def __init__(self, network: HeadNetwork, settings: Settings) -> None:
        validate_ranges({"lattice_mm": (4, 100)}, lattice_mm=settings.lattice_mm)
        super().__init__(network, settings, POSE_SIZE + 2 * network.size.code)
        self._mlp = BakedMlp(network, self._compute_second_code_weight, settings.lattice_mm, settings.doubling_mm)
        self._pose = self._decode_pose(self.latents.detach().to(network.mean.device))
        # Mean and covariance square root of the cover code for the selected hairstyle.
        persistent, cover = network.size.cover > 0, self.latents.new_ones(network.size.cover)
        self.style_mean: Tensor = nn.Buffer(0 * cover, persistent=persistent)
        self.style_spread: Tensor = nn.Buffer(cover.diag(), persistent=persistent)

    def set_hairstyle(self, mean: Tensor, covariance_root: Tensor) -> None:
        self.style_mean, self.style_spread = mean, covariance_root
        self.apply_update(torch.zeros_like(self.latents))

    def linearise_cover_sdf(self, points: Points) -> tuple[Float[Tensor, " n"], Float[Tensor, "n cover"]]:
        """Return the cover's signed distances and their Jacobian with respect to the cover code."""
        modes = OUTPUT_MM * self.network.modes[self.network.size.cover_code, :, COVER_CHANNEL]
        return self._compute_layers(points).cover, self._mlp.sample_features(self._apply_pose(points)) @ modes.T

    def expression_modes(self, points: Points) -> Float[Tensor, "n 3 mode"]:
        modes = self.network.modes[self.network.size.expression_code, :, :3]
        return -OUTPUT_MM * torch.einsum("nf,mfc->ncm", self._mlp.sample_features(self._apply_pose(points)), modes)

    @property
    def expression(self) -> Float[Tensor, " mode"]:
        return self.latents.data[POSE_SIZE:][self.network.size.expression_code]

    def linearise_cover(self, points: Points) -> tuple[Tensor, Tensor]:
        posed, layers = self._apply_pose(points), self._compute_layers(points)
        code_jacobian = self._mlp.sample_features(posed) @ (-OUTPUT_MM * self.network.modes[:, :, COVER_CHANNEL]).T
        return layers.skin - layers.cover, self._build_jacobian(posed, 0 * posed, code_jacobian)

    def apply_update(self, step: Float[Tensor, " latent"]) -> None:
        super().apply_update(step)
        self._pose = self._decode_pose(self.latents.detach())
        sigmas = step.new_tensor([[1], [self.settings.second_code_sigma]])
        codes, cover = self.latents.detach()[POSE_SIZE:].view(2, -1) * sigmas, self.network.size.cover_code
        codes[:, cover] = self.style_mean + codes[:, cover] @ self.style_spread.T
        self._mlp.set_codes(codes)

    @property
    def upright_from_head(self) -> Array:
        matrix, shift = (part.detach().cpu().double().numpy() for part in self._pose)
        return make_similarity(matrix, shift)

    def distances(self, points: Points, views: ViewIndices = None) -> Tensor:
        return self._compute_layers(points).distances

    def above_skin(self, points: Points) -> Tensor:
        return self._compute_layers(points).skin

    def to_canonical(self, points: Points, views: ViewIndices = None) -> Points:
        posed = self._apply_pose(points)
        return posed + self._mlp.sample_outputs(posed, 3)

    @torch.no_grad()
    def from_canonical(self, canonical: Points, views: ViewIndices = None) -> Points:
        matrix, shift = self._pose
        return (invert_warp(lambda points: self._mlp.sample_outputs(points, 3), canonical) - shift) @ matrix.inverse().T

    @torch.enable_grad()
    def linearise(self, points: Points, views: ViewIndices, hair: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        posed = self._apply_pose(points.requires_grad_())
        features, outputs = self._mlp.sample_features(posed.detach()), self._mlp.sample_outputs(posed)
        layers = self.network.compute_layers(posed, outputs)
        distances = layers.distances
        if self.detail and not self.detail.levels_in_use:
            # The cover has no gradient where it is below the skin, so use the gradient of a smoother union.
            union = smooth_min(layers.skin, layers.cover, self.settings.cover_blend_mm)
            soft_distances = torch.lerp(distances, union, compute_non_face_weight(points.detach()))
            distances = distances.detach() + soft_distances - soft_distances.detach()
        distances = distances if hair is None else torch.lerp(distances, layers.cover, hair)
        distances = self.detail(points, distances) if self.detail else distances
        gradients, *partials = torch.autograd.grad(distances.sum(), [points, posed, outputs])
        if hair is not None:
            # Hair far from the skull or over the body must not constrain the geometry under it.
            decoupling = hair * smoothstep(layers.skin.detach(), 12, 25).maximum(is_on_body(points.detach()))
            for partial in partials:
                partial[:, :3] *= 1 - decoupling[:, None]
        code_jacobian = self.network.compute_code_jacobian(features, partials[1])
        return distances.detach(), gradients, self._build_jacobian(posed.detach(), partials[0], code_jacobian)

    def linearise_warp(self, points: Points, views: ViewIndices) -> tuple[Points, Float[Tensor, "n 3 latent"]]:
        posed = self._apply_pose(points)
        features = self._mlp.sample_features(posed)
        code_jacobians = features @ (OUTPUT_MM * self.network.modes[:, :, :3].permute(2, 1, 0).contiguous())
        axes = torch.eye(3, device=points.device)[:, None].expand(3, *points.shape)
        jacobians = [self._build_jacobian(posed, *pair) for pair in zip(axes, code_jacobians, strict=True)]
        return self.to_canonical(points), torch.stack(jacobians, dim=1)

    def _compute_second_code_weight(self, points: Points) -> Float[Tensor, " n"]:
        return compute_non_face_weight(points, *self.settings.second_code_radii)

    def _decode_pose(self, latents: Tensor) -> tuple[Float[Tensor, "3 3"], Float[Tensor, " 3"]]:
        """Return the matrix and translation from the head frame to the prior's frame."""
        pose = latents[:POSE_SIZE] * latents.new_tensor(self.settings.pose_sigmas)
        identity = torch.eye(3, device=pose.device, dtype=pose.dtype)
        return torch.linalg.matrix_exp(torch.linalg.cross(identity, pose[None, :3]) + pose[6] * identity), pose[3:6]

    def _apply_pose(self, points: Points) -> Points:
        matrix, shift = self._pose
        return torch.addmm(shift, points, matrix.T)

    def _compute_layers(self, points: Points) -> Layers:
        posed = self._apply_pose(points)
        return self.network.compute_layers(posed, self._mlp.sample_outputs(posed))

    def _build_jacobian(self, posed: Points, gradients: Tensor, code_jacobian: Tensor) -> Tensor:
        offsets = posed - self._pose[1]
        pose = [torch.linalg.cross(offsets, gradients), gradients, (offsets * gradients).sum(dim=1, keepdim=True)]
        pose_jacobian = torch.cat(pose, dim=1) * posed.new_tensor(self.settings.pose_sigmas)
        weight = self._compute_second_code_weight(posed)[:, None]
        code_jacobian[:, self.network.size.cover_code] @= self.style_spread
        # Only face points constrain the pose. Otherwise voluminous hair would scale up the entire prior.
        second_jacobian = self.settings.second_code_sigma * weight * code_jacobian
        return torch.cat([(1 - weight) * pose_jacobian, (1 - weight) * code_jacobian, second_jacobian], dim=1)
