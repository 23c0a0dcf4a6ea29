"""Synthetic subjects: a FaceKit head on an anny body, with hair and clothing."""

from dataclasses import dataclass, replace

import igl
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation
from torch import Tensor

from h3dnet.fields.head import COVER_BLEND_MM, COVER_DEPTH_MM
from h3dnet.fields.marching_cubes import extract_mesh
from h3dnet.geometry.arrays import Array, BoolMask, smooth_min, smoothstep
from h3dnet.geometry.head_frame import BOUNDS, FLOOR_MM, NECK_PIVOT, clip_below_shoulders, compute_neck_height
from h3dnet.geometry.surface import Surface
from h3dnet.synthetic.bodies import Bodies, sample_bodies
from h3dnet.synthetic.facekit import EXPRESSIONS, FaceKit
from h3dnet.synthetic.hair import Hair, Skull, compute_scalp_mask
from h3dnet.synthetic.outfit import Outfit

SEAM_MM = (-82.0, -128.0)  # The range of neck heights over which the head blends into the body.
MAX_BODIES = 512
IDENTITY_MODES, EXPRESSION_PROBABILITY = 116, 0.15
HEAD_ROTATION_SIGMAS_DEG = (7.0, 8.0, 3.5)  # Pitch, yaw and roll.


class Skin:
    """A head and a body, blended along the neck."""

    def __init__(self, head: Surface, body: Surface, canonical: "Skin | None" = None) -> None:
        self.head, self.body = head, body
        self._canonical = (canonical.head, canonical.body) if canonical else (head, body)

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """Return the signed distances at `points`, and the corresponding points in canonical space."""
        shoulder_mask = smoothstep(np.abs(points[:, 0]), 90, 130) * smoothstep(points[:, 1], -40, -80)
        weight = np.maximum(smoothstep(compute_neck_height(points), *SEAM_MM), shoulder_mask)
        distances, canonical_points = np.zeros(len(points)), points.copy()
        surfaces = self.head, self.body
        for surface, canonical, weights in zip(surfaces, self._canonical, (1 - weight, weight), strict=True):
            if (mask := weights > 0).any():
                sdf_values, closest = surface.compute_signed_distances(points[mask])
                distances[mask] += weights[mask] * sdf_values
                offsets = closest.interpolate_values(canonical.vertices - surface.vertices)
                canonical_points[mask] += weights[mask, None] * offsets
        return distances, canonical_points


@dataclass(frozen=True)
class Subject:
    skin: Skin
    hair: Hair
    outfit: Outfit
    identity: Array
    expression: Array

    def compute_layers(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the canonical points, the skin SDF and the cover (hair and clothing) SDF at `points`."""
        skin, canonical_points = self.skin(points)
        cover = np.minimum(self.hair.compute_sdf(points), self.outfit.compute_sdf(skin, canonical_points))
        return canonical_points, skin, np.minimum(cover, skin + COVER_DEPTH_MM)

    def build_mesh(self, cell_mm: float = 2.0, floor_mm: float = FLOOR_MM) -> trimesh.Trimesh:
        """Extract a watertight mesh, clipped below the shoulders at height `floor_mm`."""

        def compute_sdf(points: Tensor) -> Tensor:
            _, skin, cover = self.compute_layers(points.double().numpy())
            return points.new_tensor(smooth_min(skin, cover, COVER_BLEND_MM))

        return extract_mesh(clip_below_shoulders(compute_sdf, floor_mm), BOUNDS, cell_mm)


class Neck:
    """Joins heads to bodies. `head` and `body` are the mean vertices of the two topologies."""

    def __init__(self, head: Array, body: Array) -> None:
        self._masks = [_compute_neck_mask(vertices) for vertices in (head, body)]
        self._skinning_weights = [
            smoothstep(compute_neck_height(points), -62, -135)[:, None] for points in (head, body)
        ]

    def attach_body(self, head: Array, body: Array, rotation_deg: Array) -> tuple[Array, Array]:
        """Align the necks, then rotate `body` by `rotation_deg` about the neck. The head frame stays fixed."""
        necks = head[self._masks[0]], body[self._masks[1]]
        offset = np.subtract(*((neck.min(axis=0) + neck.max(axis=0)) / 2 for neck in necks))
        head, body = (
            Rotation.from_rotvec(weight * rotation_deg, degrees=True).apply(vertices - NECK_PIVOT) + NECK_PIVOT
            for vertices, weight in zip((head, body + offset * [1, 0.7, 1]), self._skinning_weights, strict=True)
        )
        return head, body


class Population:
    """An indexable, unbounded set of subjects, deterministic in `seed` and the index."""

    def __init__(self, facekit: FaceKit, bodies: Bodies, seed: int) -> None:
        identities = np.concatenate([facekit.identities, bodies.morphs.transfer_offsets(facekit.neutral)])
        matrix = identities.reshape(len(identities), -1)
        principal_axes = np.linalg.eigh(matrix @ matrix.T)[1].T[::-1][:IDENTITY_MODES]  # Weights stay standard normal.
        self.facekit = replace(facekit, identities=np.tensordot(principal_axes, identities, 1))
        self.bodies, self.seed = bodies, seed
        head, body = facekit.neutral, bodies.vertices.mean(axis=0)
        self._neck = Neck(head, body)
        self._body_faces = bodies.faces[(compute_neck_height(body)[bodies.faces] < SEAM_MM[0] + 22).all(axis=1)]
        self._scalp_mask = compute_scalp_mask(head)
        self.canonical = Skin(*self._attach_body(head, body, np.zeros(3)))

    def __getitem__(self, index: int) -> Subject:
        rng = np.random.default_rng([self.seed, index])
        identity = rng.normal(size=len(self.facekit.identities))
        expression = rng.uniform(0, 1, len(EXPRESSIONS)) * (rng.random(len(EXPRESSIONS)) < EXPRESSION_PROBABILITY)
        blink_index = list(EXPRESSIONS).index("closed_eyes")
        expression[blink_index] = 1.0 if rng.random() < EXPRESSION_PROBABILITY else 0.5 * expression[blink_index]
        head = self.facekit.compute_vertices(identity, expression)
        body = self.bodies.vertices[index % len(self.bodies.vertices)]
        skin = Skin(*self._attach_body(head, body, rng.normal(0, HEAD_ROTATION_SIGMAS_DEG)), self.canonical)
        return Subject(skin, Hair(Skull(head[self._scalp_mask][::4]), rng), Outfit(rng), identity, expression)

    def _attach_body(self, head: Array, body: Array, rotation_deg: Array) -> tuple[Surface, Surface]:
        head, body = self._neck.attach_body(head, body, rotation_deg)
        return Surface(head, self.facekit.faces), Surface(body, self._body_faces)


def make_population(facekit: FaceKit, subject_count: int, seed: int) -> Population:
    return Population(facekit, sample_bodies(min(subject_count, MAX_BODIES), np.random.default_rng(seed)), seed)


def subdivide_surface(surface: Surface) -> Surface:
    vertices, faces, _, _ = igl.remove_unreferenced(surface.vertices, surface.faces)
    return Surface(*igl.loop(vertices, faces))


def _compute_neck_mask(vertices: Array) -> BoolMask:
    return (np.abs(compute_neck_height(vertices) + 95) < 10) & (np.abs(vertices[:, 0]) < 80)
