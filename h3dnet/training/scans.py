"""The training dataset of raw scans, which may be open, partial, noisy, and in any pose and unit."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import scipy.stats
import torch
import trimesh
from torch import Tensor

from h3dnet.datasets.collections import MIN_MESH_COUNT
from h3dnet.errors import FitError, H3DNetError, InputError
from h3dnet.fields.sdf import sample_sdf
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.head_frame import BOUNDS, HEAD_BOX
from h3dnet.geometry.landmarks import is_on_face
from h3dnet.geometry.surface import Surface, build_kd_tree
from h3dnet.geometry.transforms import fit_similarity, transform_points
from h3dnet.io.meshes import read_mesh
from h3dnet.preprocess.scan_alignment import estimate_scan_pose
from h3dnet.prior.prior import Anchors, Prior, load_prior
from h3dnet.runs.files import write_bytes
from h3dnet.training.context import TrainingContext
from h3dnet.training.recipes import Losses, Recipe, compute_scan_losses
from h3dnet.training.store import VALIDATION_POINTS, compute_pca_latents, split_validation, write_array

MAX_ALIGNMENT_ERROR_MM = 6.0  # Median distance from the aligned face to the mean head.
HEAD_DENSITY, OFFSET_SIGMAS_MM = 3.0, (2.0, 20.0)
CANONICAL_SCAN_COUNT, PROBE_COUNT = 20, 1500


class PointCloud:
    def __init__(self, samples: Array) -> None:
        self.samples, self._tree = samples, build_kd_tree(samples[:, :3])

    def estimate_sdf(self, points: Array) -> Array:
        """Use the point-to-plane distance near the samples, and the point-to-point distance elsewhere."""
        distances, indices = self._tree.query(points, eps=0.3)
        plane_distances = ((points - self.samples[indices, :3]) * self.samples[indices, 3:6]).sum(axis=1)
        magnitudes: Array = np.maximum(abs(plane_distances), distances - 4)
        return np.copysign(magnitudes, plane_distances)


class ScanDataset:
    """The `init` prior, or else the built-in one, aligns the scans and provides the new prior's landmarks."""

    learns_canonical = True

    def __init__(self, context: TrainingContext) -> None:
        job, init_path, _, scan_paths, cache_directory, _, process, logger = context
        self._prior = load_prior(init_path)
        cache_paths = {path: cache_directory / f"{index}.npy" for index, path in enumerate(scan_paths)}
        error_paths = {path: cache_paths[path].with_suffix(".txt") for path in scan_paths}
        for path in logger.track_progress(process.get_shard(scan_paths), "Aligning scans"):
            if not cache_paths[path].exists() and not error_paths[path].exists():
                rng = np.random.default_rng([job.seed, int(cache_paths[path].stem)])
                try:
                    samples = sample_scan(read_mesh(path), self._prior, job.data.scan_samples, rng)
                    write_array(cache_paths[path], samples)
                except H3DNetError as error:
                    write_bytes(error_paths[path], str(error).encode(errors="replace"))
        process.wait_for_all()
        failed_paths = [path for path in scan_paths if not cache_paths[path].exists()]
        self.skipped = {str(path): error_paths[path].read_text("utf-8") for path in failed_paths}
        valid_paths = [path for path in cache_paths.values() if path.exists()]
        if len(valid_paths) < MIN_MESH_COUNT:
            name, reason = next(iter(self.skipped.items()))
            raise InputError(f"Too few valid scans: {len(self.skipped)} of {len(scan_paths)} failed. {name}: {reason}")
        self._validation_paths, self.paths = split_validation(valid_paths, job.data.held_out, job.seed)

    @cached_property
    def _canonical_scans(self) -> list[PointCloud]:
        return [PointCloud(np.load(path)) for path in self.paths[:CANONICAL_SCAN_COUNT]]

    def compute_losses(self, recipe: Recipe, latents: Tensor, samples: Tensor) -> Losses:
        return compute_scan_losses(recipe.network, latents, samples)

    def compute_canonical_sdf(self, points: Tensor) -> Tensor:
        """Return the trimmed mean over several scans, which is robust to a hole in one scan."""
        distances = [cloud.estimate_sdf(points.cpu().numpy()) for cloud in self._canonical_scans]
        return points.new_tensor(scipy.stats.trim_mean(distances, 0.15))

    def compute_initial_latents(self, latent_size: int) -> Tensor:
        probes_per_scan = PROBE_COUNT // len(self._canonical_scans)
        probes = np.concatenate([cloud.samples[:probes_per_scan, :3] for cloud in self._canonical_scans])
        distances = np.stack([PointCloud(np.load(path)).estimate_sdf(probes) for path in self.paths])
        # Without per-probe normalisation, the variance of the shoulders would dominate the components.
        return compute_pca_latents(distances / (distances.std(axis=0) + 1), latent_size)

    def load_surface_points(self, index: int) -> Array:
        return np.load(self.paths[index])[:2000, :3]

    def load_validation_points(self) -> list[Array]:
        return [np.load(path)[:VALIDATION_POINTS, :3] for path in self._validation_paths]

    def compute_landmarks(self) -> tuple[Mapping[str, Array], Anchors]:
        return self._prior.landmarks, self._prior.anchors


def sample_scan(mesh: trimesh.Trimesh, prior: Prior, count: int, rng: np.random.Generator) -> Array:
    """Return shuffled rows of point, outward normal and random offset in the head frame. `prior` only aligns `mesh`."""
    scan_from_head = estimate_scan_pose(Surface(mesh.vertices, mesh.faces), prior.anchors)
    mesh = trimesh.Trimesh(transform_points(np.linalg.inv(scan_from_head), mesh.vertices), mesh.faces, process=False)
    centres = torch.tensor(mesh.triangles_center)
    in_bounds, on_head = (box.compute_inner_distance(centres) > 0 for box in (BOUNDS, HEAD_BOX))
    density = in_bounds * (1 + (HEAD_DENSITY - 1) * on_head)
    weights = mesh.area_faces * density.numpy()
    points, triangles = trimesh.sample.sample_surface(mesh, count, face_weight=weights, seed=rng.integers(2**32))
    normals = trimesh.unitize(Surface(mesh.vertices, mesh.faces).normals[mesh.faces[triangles]].sum(axis=1))
    face_mask = is_on_face(points)
    if face_mask.sum() < 50:
        raise FitError(f"The scan cannot be aligned: {face_mask.sum()} samples are on the face, and 50 are required.")
    mean_sdf = prior.network.make_sdf(torch.zeros(prior.network.size.code))
    correction: Array = np.eye(4)
    for _ in range(25):
        aligned = transform_points(correction, points[face_mask])
        _, *outputs = sample_sdf(mean_sdf, torch.from_numpy(aligned).float())
        distances, gradients = (tensor.double().numpy() for tensor in outputs)
        inliers = np.abs(distances) <= np.percentile(np.abs(distances), 80)  # Excludes beards and fringes.
        targets = aligned - distances[:, None] * gradients
        correction = fit_similarity(points[face_mask][inliers], targets[inliers], with_scale=False)
    if np.median(np.abs(distances)) > MAX_ALIGNMENT_ERROR_MM:
        raise FitError(f"The scan cannot be aligned to within {MAX_ALIGNMENT_ERROR_MM:g} mm of the mean face.")
    normals = normals @ correction[:3, :3].T
    normals *= np.sign((normals[face_mask] * gradients).sum())
    offsets = rng.normal(size=(count, 3)) * rng.choice(OFFSET_SIGMAS_MM, (count, 1))
    return np.column_stack([transform_points(correction, points), normals, offsets])
