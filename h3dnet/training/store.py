"""Memory-mapped training samples, one file per head, and other functions that the datasets share."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from h3dnet.geometry.arrays import Array
from h3dnet.runs.files import write_atomically

VALIDATION_POINTS = 12_000


def write_array(path: Path, array: np.ndarray) -> None:
    with write_atomically(path) as temporary_path:
        np.save(temporary_path, array.astype(np.float32))


def split_validation(paths: Sequence[Path], max_count: int, seed: int) -> tuple[list[Path], list[Path]]:
    """Return the validation paths (at most `max_count` and a fifth of `paths`, at least one) and the training paths."""
    shuffled = [paths[index] for index in np.random.default_rng(seed).permutation(len(paths)).tolist()]
    validation_count = max(min(max_count, len(paths) // 5), 1)
    return shuffled[:validation_count], shuffled[validation_count:]


def sample_batch(paths: Sequence[Path], head_count: int, point_count: int, rng: np.random.Generator) -> list[Tensor]:
    """Return the head indices, and their samples with shape (`head_count`, `point_count`, columns)."""
    indices, windows = rng.choice(len(paths), size=head_count, replace=head_count > len(paths)), []
    for index in indices.tolist():
        rows = np.load(paths[index], mmap_mode="r")  # Rows are shuffled, so a contiguous window is an unbiased sample.
        windows.append(rows.take(rng.integers(len(rows)) + np.arange(point_count), axis=0, mode="wrap"))
    return [torch.from_numpy(indices), torch.from_numpy(np.stack(windows))]


def compute_pca_latents(features: Array, latent_size: int) -> Float[Tensor, "head latent"]:
    """Return unit-variance PCA scores of `features` (one row per head). As initial latents they speed up training."""
    centred = torch.from_numpy(features - features.mean(axis=0)).float()
    scores = torch.linalg.svd(centred, full_matrices=False).U[:, : min(latent_size, len(centred) - 1)]
    return torch.nn.functional.pad(scores, (0, latent_size - scores.shape[1])) * len(centred) ** 0.5
