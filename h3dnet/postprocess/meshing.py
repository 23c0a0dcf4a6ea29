"""Extraction of a fitted head's mesh and landmarks, in the head frame."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import trimesh

from h3dnet.fields.sdf import project_to_surface
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.keypoints import ANATOMICAL_KEYPOINTS
from h3dnet.geometry.landmarks import match_landmarks
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import fit_similarity, get_scale, make_similarity, transform_points
from h3dnet.methods.method import FittedHead
from h3dnet.postprocess.appearance import Appearance
from h3dnet.postprocess.contours import refine_contours
from h3dnet.postprocess.texture_baker import TextureBaker
from h3dnet.prior.shape_model import ShapeModel

SPACING_MM = 4.0
"""The sample spacing on larger triangles, for occlusion tests."""
MAX_PROJECTION_MM = 3.0
"""A landmark further than this from the surface is assumed to be under hair, and is not projected."""


@dataclass(frozen=True)
class MeshedHead:
    fitted: FittedHead
    surface: Surface
    appearance: Appearance
    """`appearance.points` starts with `surface.vertices`."""
    landmarks: dict[str, Array]
    contours: dict[str, Array]
    """Eyelid and lip points."""
    world_from_head: Array
    upright_from_head: Array
    cell_mm: float

    @cached_property
    def texture_baker(self) -> TextureBaker:
        return TextureBaker(self.appearance)

    @cached_property
    def confidence(self) -> Array:
        """The confidence at each of `appearance.points`."""
        return self.appearance.compute_confidence(self.fitted.matches).cpu().numpy()

    @cached_property
    def part_labels(self) -> ImageArray:
        """The most probable part at each of `appearance.points`."""
        return self.appearance.part_probabilities.argmax(dim=0).byte().cpu().numpy()

    @cached_property
    def skin(self) -> Surface | None:
        """The surface without hair and clothes, at half resolution."""
        if not (self.fitted.warp and self.fitted.warp.has_cover):
            return None
        return self.appearance.mesh_skin(self.fitted.shape.sdf)


def to_trimesh(surface: Surface, frame: Array, **options: Any) -> trimesh.Trimesh:
    return trimesh.Trimesh(transform_points(frame, surface.vertices), surface.faces, process=False, **options)


def build_appearance(head: FittedHead, surface: Surface, cell_mm: float) -> Appearance:
    points, normals, spacing_mm, tensor = surface.vertices, surface.normals, 2 * cell_mm, head.views.to_tensor
    if not head.shape.network:  # An explicit mesh may have large triangles.
        samples = surface.sample_points(int(4 * surface.areas.sum() / SPACING_MM**2), np.random.default_rng(0))
        points, normals = (np.vstack([rows, samples.interpolate_values(rows)]) for rows in (points, normals))
        normals, spacing_mm = trimesh.unitize(normals), SPACING_MM
    return Appearance(head.views, tensor(points), tensor(normals), spacing_mm, (head.warp or head.shape).above_skin)


def mesh_head(head: FittedHead, cell_mm: float) -> MeshedHead:
    surface, views, to_tensor = head.shape.build_mesh(cell_mm), head.views, head.views.to_tensor
    warp, canonical, landmarks = head.warp or head.shape, head.canonical_landmarks, {}
    upright_from_head, contours = warp.upright_from_head, {}
    if canonical:
        points = project_to_surface(head.shape.sdf, warp.from_canonical(to_tensor(np.array([*canonical.values()]))))
        landmarks = dict(zip(canonical, points.cpu().double().numpy(), strict=True))
        # The latent code can absorb the pose's scale, so normalise by the size of the face landmarks instead.
        scale = get_scale(fit_similarity(*match_landmarks(landmarks, canonical))) / get_scale(upright_from_head)
        upright_from_head = make_similarity(np.eye(3), np.zeros(3), scale) @ upright_from_head
        contours = refine_contours(views, warp)
        pupils = {name: contours.pop(name) for name in ("left_pupil", "right_pupil")}
        landmarks |= _locate_anatomical_landmarks(head, warp, pupils)
    gauge_transform = views.parameters.camera_model.estimate_gauge_transform()
    world_from_head = views.observations.head_pose.world_from_head @ gauge_transform
    appearance = build_appearance(head, surface, cell_mm)
    return MeshedHead(head, surface, appearance, landmarks, contours, world_from_head, upright_from_head, cell_mm)


def _locate_anatomical_landmarks(head: FittedHead, warp: ShapeModel, pupils: dict[str, Array]) -> dict[str, Array]:
    to_tensor = head.views.to_tensor
    points = warp.from_canonical(to_tensor(np.array([*ANATOMICAL_KEYPOINTS.values()])))
    for name, pupil in pupils.items():
        points[list(ANATOMICAL_KEYPOINTS).index(name)] = to_tensor(pupil)
    projected = project_to_surface(head.shape.sdf, points)
    on_skin = ((projected - points).norm(dim=1, keepdim=True) < MAX_PROJECTION_MM) | (head.warp is None)
    return dict(zip(ANATOMICAL_KEYPOINTS, torch.where(on_skin, projected, points).cpu().double().numpy(), strict=True))
