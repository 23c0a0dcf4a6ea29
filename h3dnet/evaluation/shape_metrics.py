"""Pixel2Mesh's metrics: F-score, chamfer distance, earth mover's distance (EMD) and Hausdorff distance."""

import numpy as np
import scipy.optimize
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from h3dnet.geometry.arrays import Array

METRIC_SAMPLE_COUNT, EMD_SAMPLE_COUNT = 10_000, 1024
FACE_THRESHOLDS_MM, SQUARED_THRESHOLDS = (1, 2), {"f_score_tau": 1e-4, "f_score_2tau": 2e-4}


def compute_f_score(to_scan: Array, to_mesh: Array, threshold: float) -> float:
    """Return the harmonic mean of precision (distances `to_scan`) and recall (distances `to_mesh`), in percent."""
    precision, recall = float((to_scan < threshold).mean()), float((to_mesh < threshold).mean())
    return 200 * precision * recall / (precision + recall) if precision + recall else 0.0


def compute_emd(source: Array, target: Array) -> float:
    """Return the mean distance under the optimal one-to-one assignment."""
    costs = cdist(source[:EMD_SAMPLE_COUNT], target[:EMD_SAMPLE_COUNT])
    return float(costs[scipy.optimize.linear_sum_assignment(costs)].mean())


def compute_face_metrics(mesh_points: Array, scan_points: Array, to_scan: Array, to_mesh: Array) -> dict[str, float]:
    """Score random surface samples, given their point-to-surface distances `to_scan` and `to_mesh`."""
    return {f"f_score_{mm}mm": compute_f_score(to_scan, to_mesh, mm) for mm in FACE_THRESHOLDS_MM} | {
        "chamfer_mm": float(to_scan.mean() + to_mesh.mean()) / 2,
        "earth_movers_mm": compute_emd(mesh_points, scan_points),
        "hausdorff_mm": float(max(to_scan.max(), to_mesh.max())),
    }


def compute_object_metrics(mesh_points: Array, scan_points: Array) -> dict[str, float]:
    """Score unit-scale objects as in the Pixel2Mesh paper: point to point, with thresholds on squared distance."""
    to_scan, to_mesh = KDTree(scan_points).query(mesh_points)[0], KDTree(mesh_points).query(scan_points)[0]
    return {name: compute_f_score(to_scan**2, to_mesh**2, tau) for name, tau in SQUARED_THRESHOLDS.items()} | {
        "chamfer": 1000 * float(np.square(to_scan).mean() + np.square(to_mesh).mean()),
        "earth_movers": compute_emd(mesh_points, scan_points),
        "hausdorff": float(max(to_scan.max(), to_mesh.max())),
    }
