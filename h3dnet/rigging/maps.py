"""A rig's colour and normal maps: low-frequency colour from the mesh, high-frequency detail from the images."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import trimesh
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from h3dnet.geometry.arrays import Array, smoothstep
from h3dnet.geometry.head_frame import SKIN, compute_face_radii, compute_skin_weight
from h3dnet.geometry.surface import Surface, SurfacePoints
from h3dnet.postprocess.atlas import Atlas
from h3dnet.rendering.images import to_uint8
from h3dnet.rigging.delighting import remove_lighting
from h3dnet.rigging.image_bands import LOG_OFFSET, ImageBands, compute_view_weights
from h3dnet.rigging.inner_colours import compute_inner_colours
from h3dnet.rigging.registration import Registration
from h3dnet.rigging.subject import Subject
from h3dnet.rigging.template import Part

COARSE_SIZE = 512  # In texels. Sufficient for the mesh's vertex colours.
BLINK_AREA_RATIOS = (1.5, 2.5)  # Detail fades over this range, or a blink would stretch the lashes over the eyelid.


class _CoarseTexels:
    """The occupied texels of a low-resolution copy of an atlas."""

    def __init__(self, atlas: Atlas) -> None:
        self.atlas, size = atlas, min(COARSE_SIZE, atlas.size)
        coarse = atlas._replace(texel_coords=atlas.texel_coords * size / atlas.size, size=size)
        # uv_samples index the atlas's vertices, and mesh_samples index the mesh's.
        occupied, self.uv_samples = coarse._replace(vertex_map=np.arange(len(atlas.vertex_map))).rasterise_texels()
        self.mesh_samples = self.uv_samples._replace(corners=atlas.vertex_map[self.uv_samples.corners])
        self.nearest_indices = coarse.dilate_texels(occupied, np.arange(len(occupied)))

    def upsample_values(self, values: Array) -> Tensor:
        """Return per-texel `values` at the atlas's full resolution, as channel x texel."""
        image = torch.from_numpy(values.astype(np.float32)[self.nearest_indices]).permute(2, 0, 1)
        return interpolate(image.contiguous()[None], (self.atlas.size,) * 2, mode="bilinear")[0].flatten(1)


def bake_head_maps(
    head: Registration, units: Mapping[str, Array], atlas: Atlas, subject: Subject, views: Sequence[ImageBands]
) -> tuple[Image.Image, Image.Image]:
    """Return the colour map and the tangent-space normal map. Skin under hair or clothes has a uniform colour."""
    texels, surface, smooth_colours = _CoarseTexels(atlas), subject.head_surface, subject.smooth_values(subject.colours)
    albedo, skin_tone = _estimate_albedo(subject, smooth_colours)
    samples, anchors = texels.mesh_samples, surface.locate_points(head.vertices)
    is_skin = head.template.get_vertex_mask(Part.SKIN)[samples.corners].all(axis=1)
    is_exposed = anchors.interpolate_values(subject.skin_weights) > 0
    visible = np.flatnonzero(is_skin & is_exposed[samples.corners].any(axis=1))
    points = samples.interpolate_values(head.vertices)
    closest = surface.locate_points(points[visible])
    distances = np.linalg.norm(points[visible] - closest.interpolate_values(surface.vertices), axis=1)
    skin_weights = (closest.interpolate_values(subject.skin_weights) * smoothstep(distances, 8, 4))[:, None]

    colours = np.tile(skin_tone, (len(points), 1))
    colours[visible] += skin_weights * (closest.interpolate_values(albedo) - skin_tone)
    inner_samples = SurfacePoints(samples.corners[~is_skin], samples.weights[~is_skin])
    colours[~is_skin] = compute_inner_colours(head.template, inner_samples, subject, skin_tone)
    view_weights = np.zeros((len(points), len(views)))
    vertex_weights = compute_view_weights(views, surface, anchors, smooth_colours) * _compute_blink_fade(head, units)
    view_weights[visible] = skin_weights * samples.interpolate_values(vertex_weights.T)[visible]

    normals = trimesh.unitize(samples.interpolate_values(atlas.surface.normals)[visible])
    tangents = trimesh.unitize(texels.uv_samples.interpolate_values(atlas.tangents)[visible])
    axes = np.stack([tangents, np.cross(normals, tangents), normals], axis=1)
    targets = np.einsum("nab,nb->na", axes, trimesh.unitize(closest.interpolate_values(surface.normals)))
    confidence = (smoothstep(targets[:, 2], 0.5, 0.8) * smoothstep(distances, 2, 1))[:, None]
    tangent_normals = np.tile([0, 0, 1.0], (len(points), 1))
    tangent_normals[visible] += skin_weights * confidence * (targets - [0, 0, 1])
    normal_map = Image.fromarray(to_uint8(trimesh.unitize(tangent_normals) / 2 + 0.5)[texels.nearest_indices])
    return _add_image_detail(texels, colours, view_weights, views), normal_map


def bake_hair_map(atlas: Atlas, subject: Subject, views: Sequence[ImageBands]) -> Image.Image:
    texels, colours = _CoarseTexels(atlas), subject.smooth_values(subject.colours)
    samples, anchors = texels.mesh_samples, subject.head_surface.locate_points(atlas.surface.vertices)
    view_weights = samples.interpolate_values(compute_view_weights(views, subject.head_surface, anchors, colours).T)
    texel_colours = samples.interpolate_values(anchors.interpolate_values(colours))
    return _add_image_detail(texels, texel_colours, view_weights, views)


def _estimate_albedo(subject: Subject, colours: Array) -> tuple[Array, Array]:
    """Return the per-vertex albedo and the median skin tone."""
    points, visibility = torch.from_numpy(subject.surface.vertices), smoothstep(subject.confidence, 0.02, 0.2)
    plain_skin = (compute_skin_weight(points) * (compute_face_radii(points) < 1.5)).numpy()
    weights = (subject.labels == SKIN) * visibility * plain_skin
    albedo = remove_lighting(colours, subject.smooth_values(subject.head_surface.normals), weights, visibility)
    return albedo, np.median(albedo[weights >= weights.max() / 2], axis=0)


def _compute_blink_fade(head: Registration, units: Mapping[str, Array]) -> Array:
    """Return per-vertex weights that fall from 1 to 0 where a blink stretches the skin."""
    faces = head.template.triangles
    poses = head.vertices, head.vertices + units["eyeBlinkLeft"] + units["eyeBlinkRight"]
    rest_areas, blink_areas = (np.bincount(faces.ravel(), Surface(pose, faces).areas.repeat(3)) for pose in poses)
    return 1 - smoothstep(blink_areas / rest_areas, *BLINK_AREA_RATIOS)


def _add_image_detail(
    texels: _CoarseTexels, colours: Array, view_weights: Array, views: Sequence[ImageBands]
) -> Image.Image:
    """Upsample `colours` and add each view's high-frequency band. `view_weights` is texel x view."""
    log_colours = texels.upsample_values(np.log(colours.clip(min=0) + LOG_OFFSET)).T
    points = texels.upsample_values(texels.mesh_samples.interpolate_values(texels.atlas.surface.vertices)).T
    for coarse_weights, view in zip(view_weights.T, views, strict=True):
        weights = texels.upsample_values(coarse_weights[:, None])[0]
        indices = (weights > 0.03).nonzero()[:, 0]
        log_colours.index_add_(0, indices, weights[indices, None] * view.sample_band(view.high_band, points[indices]))
    pixels = log_colours.exp_().sub_(LOG_OFFSET).clamp_(0, 1).mul_(255).round_().byte()
    return Image.fromarray(pixels.reshape(texels.atlas.size, -1, 3).numpy())
