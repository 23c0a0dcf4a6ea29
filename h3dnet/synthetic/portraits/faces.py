"""ICT-FaceKit's complete head, with eyeballs, teeth and lashes, on an anny body."""

from pathlib import Path
from typing import NamedTuple

import igl
import numpy as np
import trimesh

from h3dnet.geometry.arrays import Array, Indices, smoothstep
from h3dnet.geometry.head_frame import compute_ear_weight, compute_neck_height
from h3dnet.geometry.surface import Surface, build_kd_tree
from h3dnet.synthetic.bodies import PHENOTYPE_MORPHS, Bodies
from h3dnet.synthetic.colouring import EYES, LIPS, compute_polygon_sdf
from h3dnet.synthetic.facekit import SKIN_VERTICES, read_shapes
from h3dnet.synthetic.hair import Skull, SmoothNoise, compute_scalp_mask
from h3dnet.synthetic.population import SEAM_MM, Neck, subdivide_surface
from h3dnet.synthetic.portraits.materials import Material
from h3dnet.synthetic.portraits.meshes import PortraitMesh

# Vertex ranges of ICT-FaceKit.
MOUTH_SOCKET, GUMS, TEETH = slice(SKIN_VERTICES, 13294), slice(14062, 17039), slice(17039, 21451)
EYEBALLS, LASHES = (slice(21451, 22221), slice(23021, 23791)), slice(25351, 26719)
IRIS_COSINE, PUPIL_COSINE = 0.915, 0.985  # Of the angle from the optical axis at the eyeball's centre.
# The probability of each facial action, and its blendshapes' weights at full activation.
ACTIONS = [
    (0.3, {"mouthSmile": 1.0, "cheekSquint": 0.5, "mouthUpperUp": 0.3, "mouthLowerDown": 0.25}),
    (0.2, {"jawOpen": 0.45}), (0.15, {"eyeBlink": 1.5}), (0.12, {"eyeSquint": 0.8}), (0.1, {"eyeWide": 0.7}),
    (0.1, {"browDown": 0.9}), (0.15, {"browInnerUp": 0.8, "browOuterUp": 0.8}), (0.06, {"mouthPucker": 0.7}),
    (0.08, {"mouthPress": 0.7}), (0.06, {"mouthFrown": 0.7}), (0.06, {"mouthStretch": 0.6}), (0.04, {"noseSneer": 0.7}),
    (0.25, {"eyeLookIn_L": 0.7, "eyeLookOut_R": 0.7}), (0.25, {"eyeLookIn_R": 0.7, "eyeLookOut_L": 0.7}),
    (0.12, {"eyeLookUp": 0.5}), (0.2, {"eyeLookDown": 0.6}),
]  # fmt: skip
BODY_ROTATION_SIGMAS_DEG = (9.0, 20.0, 5.0)
TORSO_STRETCH_MM = -360.0  # Below this height the body is stretched, so that its lower boundary is outside any image.


class Person(NamedTuple):
    head: Surface  # The skin, with ICT-FaceKit's first SKIN_VERTICES vertices.
    body: Surface
    skull: Skull
    meshes: list[PortraitMesh]


class FaceModel:
    def __init__(self, directory: Path, bodies: Bodies) -> None:
        self.neutral, self.faces, self.landmarks, shapes = read_shapes(directory, None)
        self._bodies, skin = bodies, self.neutral[:SKIN_VERTICES]
        self.skin_faces = self.faces[(self.faces < SKIN_VERTICES).all(axis=1)]
        morphs = bodies.morphs.transfer_offsets(skin)[:, build_kd_tree(skin).query(self.neutral)[1]]
        morphs[: len(PHENOTYPE_MORPHS)] *= 1.5  # Wider than the prior's population, to include children.
        identities = [offsets for name, offsets in shapes.items() if name.startswith("identity")]
        self._identities = np.concatenate([0.9 * np.array(identities), morphs]).astype(np.float32)
        self._actions = np.array([
            sum(weight * shapes[shape] for name, weight in blend.items() for shape in shapes if shape.startswith(name))
            for _, blend in ACTIONS
        ], np.float32)  # fmt: skip
        self._neck, self._scalp_mask = Neck(skin, bodies.vertices.mean(axis=0)), compute_scalp_mask(skin)
        self.ear_mask = _compute_ear_mask(Surface(skin, self.skin_faces))
        self._lip_sdf, *eye_sdfs = (compute_polygon_sdf(skin, skin[self.landmarks[part]]) for part in (LIPS, *EYES))
        self._eye_sdf = np.minimum(*eye_sdfs)
        self._cavities = _compute_cavity_mask(Surface(self.neutral, self.skin_faces))
        # The head's neck is projected onto the body, and the two meshes are cut so that they overlap there.
        self._seam_weights = smoothstep(compute_neck_height(skin), *SEAM_MM)
        self._is_above_seam = compute_neck_height(skin) > SEAM_MM[1] - 14
        self.skin_faces = self.skin_faces[self._is_above_seam[self.skin_faces].all(axis=1)]
        body, body_faces = self._subdivide_body(bodies.vertices.mean(axis=0))
        is_shoulder = (np.abs(body[:, 0]) > 105) & (body[:, 1] < -60)
        self._body_faces = body_faces[
            ((compute_neck_height(body) < SEAM_MM[1] + 10) | is_shoulder)[body_faces].all(axis=1)
        ]

    def sample_person(self, rng: np.random.Generator) -> Person:
        activations = [(rng.random() < probability) * rng.random() for probability, _ in ACTIONS]
        limits = [1 / max(blend.values()) for _, blend in ACTIONS]
        vertices = self.neutral + np.tensordot(
            rng.standard_normal(len(self._identities), np.float32), self._identities, 1
        )
        vertices += np.tensordot(np.minimum(activations, limits).astype(np.float32), self._actions, 1)
        body_vertices = self._bodies.vertices[rng.integers(len(self._bodies.vertices))]
        rotation_deg = rng.normal(0, BODY_ROTATION_SIGMAS_DEG)
        skin, body_vertices = self._neck.attach_body(vertices[:SKIN_VERTICES], body_vertices, rotation_deg)
        body_vertices, body_faces = self._subdivide_body(body_vertices)
        body_vertices[:, 1] -= 12 * (TORSO_STRETCH_MM - body_vertices[:, 1]).clip(min=0)
        neck, neck_faces = self._seam_weights > 0, body_faces[np.abs(body_vertices[body_faces[:, 0], 1] + 130) < 90]
        projected = Surface(body_vertices, neck_faces).find_closest_points(skin[neck])[0]
        skin[neck] += self._seam_weights[neck, None] * (projected - skin[neck])
        body = Surface(*igl.remove_unreferenced(body_vertices, self._body_faces)[:2])
        vertices[:SKIN_VERTICES] = skin
        meshes = [
            self._build_head_mesh(vertices, rng),
            PortraitMesh.from_triangles(body.vertices, body.faces, Material.SKIN),
        ]
        return Person(Surface(skin, self.skin_faces), body, Skull(skin[self._scalp_mask][::4]), meshes)

    def _subdivide_body(self, vertices: Array) -> tuple[Array, Indices]:
        surface = subdivide_surface(Surface(vertices, self._bodies.faces))
        return surface.vertices, surface.faces

    def _build_head_mesh(self, vertices: Array, rng: np.random.Generator) -> PortraitMesh:
        materials, opacities = np.full(len(vertices), Material.SKIN), np.zeros(len(vertices))
        tints = np.ones_like(vertices)
        opacities[: TEETH.stop], opacities[LASHES] = 1, rng.uniform(0.1, 0.6)
        opacities[:SKIN_VERTICES] = np.where(self._is_above_seam, 1, -100)
        materials[:SKIN_VERTICES][self.ear_mask], tints[:SKIN_VERTICES] = Material.EAR, self._sample_skin_tints(rng)
        materials[MOUTH_SOCKET] = materials[GUMS] = materials[TEETH] = Material.MOUTH
        tints[MOUTH_SOCKET], tints[GUMS], tints[TEETH] = (0.2, 0.04, 0.04), (0.45, 0.13, 0.13), (0.95, 0.86, 0.7)
        tints[MOUTH_SOCKET.stop : GUMS.start], tints[LASHES] = (0.8, 0.5, 0.5), 0.05
        for eyeball in EYEBALLS:
            points = self.neutral[eyeball]
            cosines = trimesh.unitize(points - (points.min(axis=0) + points.max(axis=0)) / 2)[:, 2]
            materials[eyeball], opacities[eyeball] = np.where(cosines > IRIS_COSINE, Material.IRIS, Material.SCLERA), 1
            tints[eyeball][cosines > PUPIL_COSINE] = 0.03
        face_materials = np.median(materials[self.faces], axis=1).astype(int)
        return PortraitMesh.from_triangles(vertices, self.faces, face_materials, opacities, tints, self.neutral)

    def _sample_skin_tints(self, rng: np.random.Generator) -> Array:
        """Return the colour factors of the lips, eyelids, flushed regions and blemishes."""
        points = self.neutral[:SKIN_VERTICES]
        is_front, mirrored = smoothstep(points[:, 2], 60, 80), np.c_[np.abs(points[:, 0]), points[:, 1:]]
        lipstick = rng.uniform([0.5, 0.08, 0.1], [1, 0.4, 0.5])
        lips = lipstick if rng.random() < 0.1 else np.array([0.8, 0.52, 0.58]) ** rng.uniform(0.4, 1.4)
        eyelids = is_front * smoothstep(self._eye_sdf, rng.uniform(6, 14), 0)
        eyelid_tint = np.array([0.7, 0.62, 0.64]) ** rng.uniform(0, 1.5)
        cheeks = smoothstep(np.linalg.norm(mirrored - [45, 2, 90], axis=1), 35, 5)
        nose = smoothstep(np.linalg.norm(points - [0, 4, 128], axis=1), 25, 5)
        regions = [
            (is_front * smoothstep(self._lip_sdf, 1.5, -1.5), lips),
            (eyelids, eyelid_tint),
            (is_front * smoothstep(self._eye_sdf, 2.0, 0.3), np.full(3, rng.uniform(0.15, 0.8))),
            (cheeks, np.array([1, 0.78, 0.8]) ** rng.random()),
            (nose, np.array([1, 0.8, 0.8]) ** rng.random()),
        ]
        blemishes = smoothstep(SmoothNoise.from_rng(rng, (2, 2, 2))(points), 1.5, 3)
        regions += [
            (blemishes, np.array([0.7, 0.55, 0.5]) ** rng.random()),
            (self.ear_mask * 1.0, np.array([0.95, 0.75, 0.75]) ** rng.random()),
            (self._cavities, np.array([0.35, 0.18, 0.17])),
        ]
        return np.prod([1 + mask[:, None] * (tint - 1) for mask, tint in regions], axis=0)


def _compute_ear_mask(skin: Surface) -> np.ndarray:
    """Return the vertices near the ears that protrude from the skull or lie in the auricle's folds."""
    candidates = np.flatnonzero(compute_ear_weight(skin.vertices) > 0.1)
    protrudes = Skull(skin.vertices[compute_scalp_mask(skin.vertices)]).compute_sdf(skin.vertices[candidates]) > 5
    return np.isin(
        np.arange(len(skin.vertices)), candidates[protrudes | (skin.compute_ambient_visibility(candidates) < 0.7)]
    )


def _compute_cavity_mask(skin: Surface) -> Array:
    """Return 1 inside the nostrils and ear canals, which the renderer's ambient shadow maps do not resolve."""
    indices, mask = np.flatnonzero(np.abs(skin.vertices[:SKIN_VERTICES, 1] - 2) < 17), np.zeros(SKIN_VERTICES)
    mask[indices] = smoothstep(skin.compute_ambient_visibility(indices), 0.45, 0.1)
    return mask
