"""Progress images: the current surface rendered over the input images."""

import numpy as np
import torch
from torch import Tensor

from h3dnet.fitting.filters import sample_stack
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.arrays import ImageArray
from h3dnet.geometry.cameras import compute_yaws, make_pixel_grid
from h3dnet.geometry.head_frame import FACE_CENTRE
from h3dnet.rendering.images import shade_normals, tile_images, to_uint8
from h3dnet.rendering.rasteriser import rasterise_points

TILE_SIZE, PIXEL_MM, OPACITY, YAWS_DEG = 256, 1.4, 0.6, (-70, 0, 70)


def render_overlay(views: PosedViews, points: Tensor, normals: Tensor, areas: Tensor) -> ImageArray:
    """Render the untextured surface over the masked images of the views closest to `YAWS_DEG`."""
    tiles, offsets = [], make_pixel_grid(TILE_SIZE, TILE_SIZE).to(points) - TILE_SIZE / 2
    batch, yaws = views.batch, compute_yaws(views.cameras.centres.cpu().numpy())
    for view in dict.fromkeys(int(np.abs(yaws - yaw).argmin()) for yaw in YAWS_DEG):
        camera, step = views.cameras[[view]], PIXEL_MM / batch.pixel_mm[view]
        centre = camera.project_points(points.new_tensor([FACE_CENTRE]))[0]
        slots, pixels = batch.sizes.new_tensor([[view]]), (centre + step * offsets)[:, None]
        *rgb, mask = (sample_stack(plane, slots, pixels)[0, 0] for plane in (*batch.colours.unbind(1), batch.masks))
        mask *= ((pixels >= 0) & (pixels < batch.sizes[view])).all(dim=-1)[0, 0]
        tile = (1 + (torch.stack(rgb) - 1) * mask).T.cpu().numpy()
        pixels, depths = camera.project_points(points[order := camera.project_points(points)[1][0].argsort()])
        # Rasterising the depth ranks gives the index of the nearest point at each pixel.
        ranks, radius = torch.arange(len(points)).to(depths)[None], int(areas.median().sqrt() / PIXEL_MM + 0.5)
        pixels = (pixels - centre) / step + TILE_SIZE / 2
        nearest = rasterise_points(pixels, ranks, TILE_SIZE, TILE_SIZE, radius).flatten()
        covered, visible = nearest.isfinite().cpu().numpy(), order[nearest[nearest.isfinite()].long()]
        colours = shade_normals((normals[visible] @ camera.rotations[0].T).cpu().numpy())
        tile[covered] += OPACITY * (colours - tile[covered])
        tiles.append(to_uint8(tile.reshape(TILE_SIZE, TILE_SIZE, 3)))
    return tile_images(tiles, len(tiles))
