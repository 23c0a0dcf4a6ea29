"""Colour baking: blends the views where a point is visible, and inpaints other points from the same part."""

import io
from functools import cached_property
from typing import NamedTuple

import igl
import numpy as np
import torch
import trimesh
import warp as wp
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize, pad
from trimesh.visual.material import PBRMaterial

from h3dnet.fields.spline import Spline, build_local_sums
from h3dnet.fitting.lighting import fit_lighting
from h3dnet.fitting.visibility import compute_edge_clearance
from h3dnet.geometry.arrays import Indices, smoothstep
from h3dnet.geometry.head_frame import BOUNDS, HAIR, SKIN, compute_non_face_weight
from h3dnet.geometry.surface import Surface, build_kd_tree
from h3dnet.postprocess.appearance import Appearance
from h3dnet.postprocess.atlas import Atlas
from h3dnet.postprocess.texture_kernels import accumulate_image, resolve_colours
from h3dnet.runs.threads import parallel_map

FILL_CELL_MM, MAX_SAMPLES, MIN_PIXEL_MM = 24.0, 1200, 0.2
MIRROR_PENALTY_MM = 15.0
"""Added to the distance of colour samples that are mirrored from the other side of the head."""
MIN_VISIBILITY, FULL_VISIBILITY, MAX_LOG_SHADING = 0.02, 0.3, 0.2
COSINE_EXPONENT, FEATHER_ITERATIONS, MIN_RELATIVE_WEIGHT = 4, 3, 0.02


class BarycentricSamples(NamedTuple):
    vertices: Float[Tensor, "vertex 3"]
    point_indices: Int[Tensor, " vertex"]
    """The index of the nearest of `Appearance.points` to each vertex."""
    corners: Int[Tensor, "m corner"]
    weights: Float[Tensor, "m corner"]


class TextureBaker:
    def __init__(self, appearance: Appearance) -> None:
        self._views, self._points, self._normals = appearance.views, appearance.points, appearance.normals
        self._parts, self._visibility = appearance.part_probabilities, appearance.visibility
        self._spacing_mm = appearance.spacing_mm
        self._validity = torch.stack(parallel_map(self._compute_validity, range(len(self._views))))

    def _compute_validity(self, view_index: int) -> Float[Tensor, " n"]:
        """Attenuate visibility where the view may show the background, another part, or an occluder such as an ear."""
        view, indices = self._views.select_view(view_index), (visible := self._visibility[view_index]).nonzero()[:, 0]
        maps = view.batch.predictions
        view_indices, pixels = torch.zeros_like(indices)[None], view.project_points(self._points[indices])[0]
        agreement = (maps.sample_parts(view_indices, pixels)[:, 0] * self._parts[:, indices]).sum(dim=0)
        valid = smoothstep(agreement, 0.1, 0.5) * maps.sample_maps(maps.opacity, view_indices, pixels)[0, 0]
        non_face_weight = compute_non_face_weight(self._points[indices], 0.8, 1.0)
        penalty = (1 - valid * compute_edge_clearance(view, self._points, indices)) * non_face_weight
        return visible.index_copy(0, indices, visible[indices] * (1 - penalty))

    def bake_vertex_colours(self) -> Float[Tensor, "n 3"]:
        """Return RGB in [0, 1] at each of `Appearance.points`."""
        samples = self._build_point_samples(torch.arange(len(self._points), device=self._points.device))
        return self._blend_views(samples, self._validity.square(), self._validity.amax(dim=0))

    def bake_texture(self, atlas: Atlas) -> tuple[trimesh.Trimesh, Indices]:
        """Return the textured mesh in the head frame, and the nearest of `Appearance.points` to each vertex."""
        points, surface = self._points, atlas.surface
        distances, nearest = build_kd_tree(points.cpu().numpy()).query(surface.vertices)
        on_cap = points.new_tensor(distances) > 2 * self._spacing_mm  # The planar cap of the neck cut.
        validity = _feather_weights(self._validity[:, nearest] * ~on_cap, surface)
        to_cameras = normalize(self._views.cameras.centres[:, None] - points[nearest], dim=2)
        cosines = (to_cameras * self._normals[nearest]).sum(dim=2).clamp(min=0.1)
        weights = validity.square() * cosines**COSINE_EXPONENT
        weights = (weights / weights.amax(dim=0).clamp(min=1e-20) - MIN_RELATIVE_WEIGHT).clamp(min=0)

        texels, texel_points = atlas.rasterise_texels()
        tensors = (torch.from_numpy(array).to(points.device) for array in (nearest, *texel_points))
        samples = BarycentricSamples(points.new_tensor(surface.vertices), *tensors)
        colours = self._blend_views(samples, weights, validity.amax(dim=0)).mul_(255).add_(0.5).clamp_(0, 255)
        packed = pad(colours.byte(), (0, 1)).view(torch.int32)[:, 0].cpu().numpy()  # 32-bit words gather faster.
        image = Image.fromarray(atlas.dilate_texels(texels, packed).view(np.uint8).reshape(atlas.size, -1, 4))
        image.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=92)  # trimesh exports the source format.
        material = PBRMaterial("skin", baseColorTexture=Image.open(jpeg), metallicFactor=0, roughnessFactor=0.85)
        visual = trimesh.visual.TextureVisuals(atlas.texel_coords / atlas.size * [1, -1] + [0, 1], material)
        normals = np.where(on_cap.cpu().numpy()[:, None], surface.normals, self._normals[nearest].cpu().numpy())
        vertices, normals = surface.vertices[atlas.vertex_map], normals[atlas.vertex_map]
        mesh = trimesh.Trimesh(vertices, atlas.faces, vertex_normals=normals, visual=visual, process=False)
        return mesh, nearest[atlas.vertex_map]

    def _blend_views(self, samples: BarycentricSamples, weights: Tensor, max_validity: Tensor) -> Tensor:
        """Blend the views by `weights` (view x vertex), fading to the inpainted RGB as `max_validity` falls to zero."""
        sums = weights.new_zeros(len(samples.weights), 4)
        for view, view_weights in enumerate(weights):
            active, factors = view_weights.nonzero()[:, 0], view_weights.new_zeros(len(view_weights), 4)
            gains = self._compute_gains(view, samples.point_indices[active])
            factors[active] = view_weights[active, None] * pad(gains, (0, 1), value=1.0)
            self._accumulate_view(view, samples, factors, sums)
        fallbacks = torch.column_stack([self._inpainted_colours[samples.point_indices], max_validity])
        ramp = wp.vec2(MIN_VISIBILITY, FULL_VISIBILITY)
        resolve_colours(len(sums), samples.corners, samples.weights, fallbacks, ramp, sums)
        return sums[:, :3]

    def _build_point_samples(self, indices: Tensor) -> BarycentricSamples:
        points, corners = self._points[indices], torch.arange(len(indices)).to(indices)[:, None].int()
        return BarycentricSamples(points, indices, corners, torch.ones_like(points[:, :1]))

    def _accumulate_view(self, view: int, samples: BarycentricSamples, factors: Tensor, sums: Tensor) -> None:
        image, stride = self._images[view]
        camera = self._views.get_uncropped_cameras()[[view]].scale_intrinsics(1 / stride).to(sums.device, sums.dtype)
        pixels = camera.project_points(self._views.select_view(view).apply_motion(samples.vertices))[0][0]
        accumulate_image(len(sums), samples.corners, samples.weights, image, pixels, factors, sums)

    @cached_property
    def _images(self) -> list[tuple[Tensor, int]]:
        """Each downsampled input image and its stride. The resolution may exceed that of the fit."""
        scene_pixel_mm = self._views.batch.pixel_mm.cpu() / self._views.batch.scene_from_crop[:, 0, 0]
        strides = [max(1, int(MIN_PIXEL_MM / pixel_mm)) for pixel_mm in scene_pixel_mm]
        return [
            (torch.from_numpy(np.array(Image.fromarray(image).reduce(stride))).to(self._points.device), stride)
            for image, stride in zip(self._views.observations.scene.images, strides, strict=True)
        ]

    @cached_property
    def _colour_samples(self) -> tuple[Int[Tensor, " m"], Float[Tensor, "view m"], Float[Tensor, "view m 3"]]:
        """The indices, weights and colours of up to `MAX_SAMPLES` fully visible points."""
        visible = (self._validity.amax(dim=0) > FULL_VISIBILITY).nonzero()[:, 0]
        indices = visible[:: len(visible) // MAX_SAMPLES + 1]
        samples, sums = self._build_point_samples(indices), self._points.new_zeros(len(self._views), len(indices), 4)
        for view, view_sums in enumerate(sums):
            self._accumulate_view(view, samples, torch.ones_like(view_sums), view_sums)
        return indices, self._validity[:, indices].square(), sums[..., :3]

    @cached_property
    def _lighting(self) -> tuple[Float[Tensor, "view 3"], Float[Tensor, "term 3"]]:
        """Per-view exposure and white balance, and the camera-relative shading coefficients, in log RGB."""
        indices, view_weights, colours = self._colour_samples
        count, skin = len(self._views), self._parts[SKIN, indices] + 0.02
        basis = torch.stack([self._compute_shading_basis(view, indices) for view in range(count)])
        logs, weights = (colours + 0.05).log(), view_weights * skin
        exposures = torch.eye(count).to(basis)[..., None].expand(-1, -1, len(indices))
        solution = fit_lighting(torch.cat([exposures, basis.movedim(2, 0)]), logs.movedim(2, 0), weights)[0].T
        return solution[:count], solution[count:]

    def _compute_shading_basis(self, view: int, indices: Tensor) -> Float[Tensor, "m 1"]:
        """Return the squared component of the smoothed normals along the camera's x axis."""
        return (self._smoothed_normals[indices] @ self._views.cameras.rotations[view, 0, :, None]).square()

    @cached_property
    def _smoothed_normals(self) -> Float[Tensor, "n 3"]:
        return normalize(build_local_sums(self._points[::4], self._normals[::4].T, 8)(self._points).T, dim=1)

    @cached_property
    def _diffuse_weights(self) -> Float[Tensor, " n"]:
        """1 for skin and light hair, which are diffuse, and 0 for dark hair, whose reflection is mostly specular."""
        indices, weights, colours = self._colour_samples
        hair_weights = normalize((weights * self._parts[HAIR, indices]).flatten(), p=1, dim=0)
        lightness = hair_weights @ colours.mean(dim=2).flatten()
        return self._parts[SKIN] + self._parts[HAIR] * smoothstep(lightness, 0.14, 0.26)

    def _compute_gains(self, view: int, indices: Tensor) -> Float[Tensor, "m 3"]:
        """Return the RGB factors that normalise the exposure of `view` and remove its camera-relative shading."""
        exposures, coefficients = self._lighting
        shading = (self._compute_shading_basis(view, indices) @ coefficients).clamp(-MAX_LOG_SHADING, MAX_LOG_SHADING)
        return (-exposures[view] - self._diffuse_weights[indices, None] * shading).exp()

    @cached_property
    def _inpainted_colours(self) -> Float[Tensor, "n 3"]:
        """Smooth colours at all points, by inverse distance weighting of the visible samples of the same part."""
        indices, weights, colours = self._colour_samples
        gains = torch.stack([self._compute_gains(view, indices) for view in range(len(self._views))])
        means = (weights[..., None] * colours * gains).sum(dim=0) / weights.sum(dim=0)[:, None]
        grid, points = Spline(BOUNDS, FILL_CELL_MM).to(means.device), self._points[indices]
        occupied = grid.splat_values(self._points, torch.ones_like(self._points.T[:1]))[0] > 0
        nodes, mirrored = grid.compute_nodes()[occupied], points * points.new_tensor([-1, 1, 1])
        distances = torch.cdist(nodes, points).minimum(torch.cdist(nodes, mirrored).add_(MIRROR_PENALTY_MM))
        kernel = (distances.square_() / FILL_CELL_MM**2 + 1).reciprocal_().pow_(3)
        inpainted = torch.zeros_like(self._points)
        for probabilities in normalize(self._parts * (self._parts > 0.01), p=1, dim=0):
            weight, active = probabilities[indices] ** 4 + 1e-6, probabilities.nonzero()[:, 0]
            values = means.new_zeros(3, *occupied.shape)
            values[:, occupied] = (kernel @ (weight[:, None] * means) / (kernel @ weight)[:, None]).nan_to_num(0.5).T
            inpainted[active] += (probabilities[active] * grid.sample_values(values, self._points[active])).T
        return inpainted


def _feather_weights(weights: Tensor, surface: Surface) -> Tensor:
    """Attenuate each view's `weights` near its occlusion boundaries, to avoid seams between views."""
    adjacency, values = igl.adjacency_matrix(surface.faces), weights.T.cpu().numpy()
    for _ in range(FEATHER_ITERATIONS):
        values = np.minimum(values, adjacency @ values / np.asarray(adjacency.sum(axis=1)).reshape(-1, 1).clip(min=1))
    return weights.new_tensor(values.T)
