"""Upper bodies of varied phenotype and pose, and head morph targets, from the anny body model."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from h3dnet.geometry.arrays import Array, Indices
from h3dnet.geometry.surface import Surface, build_kd_tree
from h3dnet.runs.resources import require_extra

# anny is in metres, with +Z up, facing -Y.
HEAD_FROM_ANNY = 1000 * np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
EYE_MIDPOINT = np.array([0, 36.3, 79.6])
EYE_SPACING_MM = 62.6
MIN_HEIGHT_MM = -420.0
REGISTRATION_SIGMAS_MM = (40, 40, 25, 25, 15, 15)  # Gaussian kernel width per iteration.
MIN_KERNEL_MM, NEIGHBOUR_COUNT = 3.0, 16

# The standard deviation of every head morph. Left and right variants share one weight.
PHENOTYPE_MORPHS = {"gender": 0.25, "age": 0.1, "weight": 0.3, "african": 0.3, "asian": 0.3}
LOCAL_MORPHS = {
    "head-fat-incr": 0.4, "head-age-incr": 0.3, "head-back-scale-depth-incr": 0.2, "neck-double-incr": 0.5,
    "forehead-temple-incr": 0.3, "forehead-nubian-incr": 0.25, "eyebrows-trans-forward": 0.08,
    "cheek-volume-incr": 0.3, "cheek-inner-incr": 0.3, "cheek-bones-incr": 0.3,
    "chin-prominent-incr": 0.25, "chin-bones-incr": 0.3, "chin-width-incr": 0.3, "chin-jaw-drop-incr": 0.3,
    "ear-wing-incr": 0.4, "ear-flap-incr": 0.35, "ear-scale-incr": 0.3, "ear-scale-vert-incr": 0.3,
    "ear-rot-forward": 0.3, "ear-trans-up": 0.25, "ear-trans-forward": 0.2, "ear-lobe-incr": 0.4,
    "eye-height2-incr": 0.2, "eye-scale-incr": 0.2, "eye-bag-incr": 0.3, "eye-eyefold-up": 0.3,
    "nose-hump-incr": 0.3, "nose-point-up": 0.3, "nose-point-width-incr": 0.3, "nose-flaring-incr": 0.3,
    "nose-greek-incr": 0.3, "nose-curve-convex": 0.3, "nose-septumangle-incr": 0.3,
    "mouth-upperlip-volume-incr": 0.35, "mouth-lowerlip-volume-incr": 0.35, "mouth-philtrum-volume-incr": 0.3,
}  # fmt: skip


class Morphs(NamedTuple):
    """Head morph targets, which extend the identity space of ICT-FaceKit."""

    vertices: Array  # The base head, in the head frame.
    offsets: Array  # Shape (morph, vertex, 3), for standard normal weights.

    def transfer_offsets(self, target: Array) -> Array:
        """Register the vertices `target` non-rigidly to `self.vertices` and interpolate the offsets at them."""
        tree, warped, subset = build_kd_tree(self.vertices), target.copy(), slice(None, None, len(target) // 1500 + 1)
        for sigma_mm in REGISTRATION_SIGMAS_MM:
            kernel = np.exp(-cdist(target, target[subset], "sqeuclidean") / (2 * sigma_mm**2)) + 1e-12
            residuals = self.vertices[tree.query(warped[subset])[1]] - warped[subset]
            warped += kernel @ residuals / kernel.sum(axis=1, keepdims=True)
        distances, indices = tree.query(warped, NEIGHBOUR_COUNT)
        # The kernel width adapts to the mesh resolution so that it always covers several vertices.
        weights = np.exp(-np.square(distances / distances[:, 3:4].clip(min=MIN_KERNEL_MM)))
        weights /= weights.sum(axis=1, keepdims=True)
        return np.stack([np.einsum("nk,nkc->nc", weights, offsets[indices]) for offsets in self.offsets])


class Bodies(NamedTuple):
    """Upper bodies with anny's heads, in the head frame, with a shared topology."""

    vertices: Array  # Shape (body, vertex, 3).
    faces: Indices
    morphs: Morphs


def sample_bodies(count: int, rng: np.random.Generator) -> Bodies:
    with require_extra("pretrain", "Generating synthetic subjects"):
        import anny
    model = anny.Anny(skinning_method="lbs", local_changes="all", phenotypes="all")
    phenotypes = {name: rng.beta(2, 2, count) for name in model.phenotype_labels}
    phenotypes |= {"gender": rng.beta(0.5, 0.5, count), "age": rng.uniform(0.42, 1, count)}

    # Rotations in degrees about anny's axes: X bends forward, Y lowers the left arm, Z swings it back.
    elevation, protraction, arm_angle = rng.normal([0, 0, 36], [6, 7, 3], (count, 3)).T
    zeros = np.zeros(count)
    neck_rotation = np.outer(rng.normal(-10, 7, count), [1, 0, 0])
    rotations = {"spine01": rng.normal(0, [3, 1, 1], (count, 3)), "neck01": neck_rotation, "head": -neck_rotation}
    for side, sign in (("L", 1), ("R", -1)):
        rotations[f"clavicle.{side}"] = sign * np.c_[zeros, elevation, protraction] + rng.normal(0, 1.5, (count, 3))
        rotations[f"upperarm01.{side}"] = sign * np.c_[zeros, arm_angle - elevation, zeros]
    poses = {bone: np.tile(np.eye(4), (count, 1, 1)) for bone in rotations}
    for bone, degrees in rotations.items():
        poses[bone][:, :3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()

    batches = []
    for batch in np.array_split(np.arange(count), -(-count // 32)):
        inputs = ({key: torch.from_numpy(value[batch]) for key, value in arg.items()} for arg in (poses, phenotypes))
        batches.append(_to_head_frame(model, model(*inputs), 0.6).astype(np.float32))
    vertices = np.concatenate(batches)
    mask = vertices[:, :, 1].mean(axis=0) > MIN_HEIGHT_MM
    faces = model.faces.numpy()
    vertices, faces = vertices[:, mask].astype(float), (mask.cumsum() - 1)[faces[mask[faces].all(axis=1)]]
    return Bodies(vertices, _remove_armpit_faces(vertices.mean(axis=0), faces), _compute_head_morphs(model))


def _to_head_frame(model: Any, output: Any, scale_exponent: float) -> Array:
    """Transform `output` to the head frame. `scale_exponent` 1 normalises the eye spacing to EYE_SPACING_MM."""
    eye_bones = [model.bone_labels.index(name) for name in ("eye.L", "eye.R")]
    eyes = output["bone_poses"][:, eye_bones, :3, 3].numpy() @ HEAD_FROM_ANNY.T
    scale = (EYE_SPACING_MM / np.linalg.norm(eyes[:, 0] - eyes[:, 1], axis=1)) ** scale_exponent
    centred = output["vertices"].numpy() @ HEAD_FROM_ANNY.T - eyes.mean(axis=1, keepdims=True)
    return centred * scale[:, None, None] + EYE_MIDPOINT


def _compute_head_morphs(model: Any) -> Morphs:
    sigmas = PHENOTYPE_MORPHS | LOCAL_MORPHS
    diagonal = torch.tensor([*sigmas.values()], dtype=torch.float64).diag()
    weights = dict(zip(sigmas, torch.cat([diagonal, -diagonal]).T, strict=True))
    phenotypes = {name: (0.7 if name == "age" else 0.5) + weights[name] for name in PHENOTYPE_MORPHS}
    morph_names = {label: label.removeprefix("l-").removeprefix("r-") for label in model.local_change_labels}
    local_changes = {label: weights[name] for label, name in morph_names.items() if name in LOCAL_MORPHS}
    positive, negative = np.split(_to_head_frame(model, model(None, phenotypes, local_changes), 1), 2)
    mask = positive[-1, :, 1] > -200
    return Morphs((positive + negative)[-1, mask] / 2, (positive - negative)[:, mask] / 2)


def _remove_armpit_faces(vertices: Array, faces: Indices) -> Indices:
    """Remove the faces where lowered arms intersect the chest, which would cause cavities in the shoulder SDF."""
    candidates = np.flatnonzero((np.abs(vertices[:, 0]) > 90) & (vertices[:, 1] < -180))
    occluded = candidates[Surface(vertices, faces).compute_ambient_visibility(candidates) < 0.45]
    return faces[~np.isin(faces, occluded).any(axis=1)]
