"""The linear head model of ICT-FaceKit, reduced to a watertight outer skin."""

import json
from dataclasses import dataclass
from pathlib import Path

import igl
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, Indices
from h3dnet.geometry.surface import Surface

SKIN_VERTICES = 11_248
MM_PER_CM = 10.0
EYEBALL_CENTRE = np.array([31.3, 36.3, 79.6])
EYEBALL_RADIUS = 15.6
CAP_RINGS = 4
MIN_VISIBILITY = 0.3  # Face vertices with a lower ambient visibility are classified as interior.


def _mirror_weights(**weights: float) -> dict[str, float]:
    return {f"{shape}_{side}": weight for shape, weight in weights.items() for side in "LR"}


# The FaceKit blendshape weights of every expression at full activation.
EXPRESSIONS = {
    "closed_eyes": _mirror_weights(eyeBlink=1.0),
    "smile": _mirror_weights(mouthSmile=0.8),
    "raised_cheeks": _mirror_weights(cheekSquint=0.5, cheekRaiser=0.5),
    "lopsided_smile": {"mouthSmile_L": 0.25, "mouthSmile_R": -0.25},
    "parted_lips": {"jawOpen": 0.18},
    "jutting_jaw": {"jawForward": 0.3},
    "raised_upper_lip": _mirror_weights(mouthUpperUp=0.35),
    "lowered_lower_lip": _mirror_weights(mouthLowerDown=0.35),
    "stretched_lips": _mirror_weights(mouthStretch=0.3, mouthDimple=0.3),
    "squint": _mirror_weights(eyeSquint=0.6),
    "frown": _mirror_weights(browDown=0.7),
    "raised_brows": _mirror_weights(browInnerUp=0.5, browOuterUp=0.5),
    "sad_mouth": _mirror_weights(mouthFrown=0.6),
    "pout": {"mouthPucker": 0.3},
    "pressed_lips": _mirror_weights(mouthPress=0.5),
    "raised_chin": {"mouthShrugLower": 0.4},
    "left_smirk": {"mouthLeft": 0.2},
    "right_smirk": {"mouthRight": 0.2},
}

# Indices into the standard 68 facial landmarks.
LANDMARKS = {
    "right_eye": 39, "left_eye": 42, "nose_tip": 30, "nose_base": 33, "right_lips": 48, "left_lips": 54,
    "right_eye_outer": 36, "left_eye_outer": 45, "nose_bridge": 27, "upper_lip": 51, "lower_lip": 57, "chin": 8,
}  # fmt: skip


@dataclass(frozen=True)
class FaceKit:
    """A linear model of watertight heads in the head frame."""

    neutral: Array
    faces: Indices
    identities: Array  # Vertex offsets for standard normal weights.
    expressions: Array  # Vertex offsets for weights in [0, 1], in the order of EXPRESSIONS.
    landmarks: Indices  # Vertex indices of the 68 landmarks.

    def compute_vertices(self, identity: Array, expression: Array) -> Array:
        return self.neutral + np.tensordot(identity, self.identities, 1) + np.tensordot(expression, self.expressions, 1)


def read_shapes(directory: Path, vertex_count: int | None) -> tuple[Array, Indices, Indices, dict[str, Array]]:
    """Read a clone of ICT-FaceKit, or its FaceXModel directory, up to `vertex_count` vertices per shape.

    Return the neutral vertices, the triangles, the landmark indices, and the vertex offsets of every shape by name.
    """
    directory = directory / "FaceXModel" if (directory / "FaceXModel").is_dir() else directory
    shapes = sorted({shape for blend in EXPRESSIONS.values() for shape in blend})
    neutral_path, landmarks_path = directory / "generic_neutral_mesh.obj", directory / "vertex_indices.json"
    for path in [neutral_path, landmarks_path, *(directory / f"{name}.obj" for name in ["identity000", *shapes])]:
        if not path.is_file():
            raise InputError(f"{directory} is not the FaceXModel directory of ICT-FaceKit: {path.name} is missing.")

    def read_vertices(path: Path) -> Array:
        with path.open() as lines:
            rows = (line for line in lines if line.startswith("v "))
            return MM_PER_CM * np.loadtxt(rows, usecols=(1, 2, 3), max_rows=vertex_count)

    neutral, faces = read_vertices(neutral_path), igl.read_triangle_mesh(neutral_path)[1]
    landmarks = np.array(json.loads(landmarks_path.read_text())["idx_to_landmark_verts"])
    paths = sorted(set(directory.glob("*.obj")) - {neutral_path})
    return neutral, faces, landmarks, {path.stem: read_vertices(path) - neutral for path in paths}


def load_facekit(directory: Path) -> FaceKit:
    neutral, faces, landmarks, offsets = read_shapes(directory, SKIN_VERTICES)
    identities = [offsets[name] for name in offsets if name.startswith("identity")]
    expressions = [sum(weight * offsets[shape] for shape, weight in blend.items()) for blend in EXPRESSIONS.values()]

    skin_faces = faces[(faces < len(neutral)).all(axis=1)]
    capped, faces = _cap_openings(np.stack([neutral, *identities, *expressions], axis=1), skin_faces)
    first_expression = 1 + len(identities)
    eyeball_offsets = _compute_eyeball_offsets(capped[:, 0])
    capped[:, 0] += eyeball_offsets
    capped[:, first_expression + list(EXPRESSIONS).index("closed_eyes")] -= eyeball_offsets / 2
    basis = _fill_cavities(capped, faces).transpose(1, 0, 2).copy()
    return FaceKit(basis[0], faces, basis[1:first_expression], basis[first_expression:], landmarks)


def _cap_openings(shapes: Array, faces: Indices) -> tuple[Array, Indices]:
    """Close the eyes, mouth and neck with vertex rings. `shapes` is (vertex, shape, 3), with the neutral first."""
    for loop in igl.boundary_loop_all(faces):
        boundary = shapes[loop]
        centre, outer = boundary.mean(axis=0, keepdims=True), np.array(loop)
        for fraction in np.arange(1, CAP_RINGS) / CAP_RINGS:
            inner = len(shapes) + np.arange(len(loop))
            shapes = np.concatenate([shapes, boundary + fraction * (centre - boundary)])
            next_outer, next_inner = np.roll(outer, -1), np.roll(inner, -1)
            faces = np.concatenate([faces, np.c_[next_outer, outer, inner], np.c_[next_outer, inner, next_inner]])
            outer = inner
        faces = np.concatenate([faces, np.c_[np.roll(outer, -1), outer, np.full_like(outer, len(shapes))]])
        shapes = np.concatenate([shapes, centre])
    return shapes, faces


def _fill_cavities(shapes: Array, faces: Indices) -> Array:
    """Replace the interior of the eyelids, nostrils and lips by harmonic interpolation, in all `shapes`."""
    surface = Surface(shapes[:, 0], faces)
    front_indices = np.flatnonzero(surface.vertices[:, 2] > EYEBALL_CENTRE[2])
    cavity = front_indices[surface.compute_ambient_visibility(front_indices) < MIN_VISIBILITY]
    fixed = np.setdiff1d(np.arange(len(shapes)), cavity)
    adjacency = igl.adjacency_matrix(faces).astype(float)
    laplacian = scipy.sparse.csr_array(scipy.sparse.csgraph.laplacian(adjacency))[cavity]
    filled = shapes.reshape(len(shapes), -1).copy()
    filled[cavity] = scipy.sparse.linalg.splu(laplacian[:, cavity].tocsc()).solve(-laplacian[:, fixed] @ filled[fixed])
    return filled.reshape(shapes.shape)


def _compute_eyeball_offsets(vertices: Array) -> Array:
    """Return the +Z offsets that project the `vertices` inside an eyeball onto its surface."""
    offsets = np.c_[np.abs(vertices[:, 0]), vertices[:, 1:]] - EYEBALL_CENTRE
    surface_z = np.sqrt((EYEBALL_RADIUS**2 - offsets[:, 0] ** 2 - offsets[:, 1] ** 2).clip(min=0))
    is_inside = np.linalg.norm(offsets, axis=1) < EYEBALL_RADIUS
    return np.outer(is_inside * (surface_z - offsets[:, 2]), [0, 0, 1])
