"""Reading, writing and formatting of a run's scores."""

from pathlib import Path

import numpy as np

from h3dnet.evaluation.scores import Evaluation, Scores
from h3dnet.geometry.arrays import Array
from h3dnet.migrations import VERSIONS
from h3dnet.runs.files import open_document, wrap_read_errors, write_json

METRICS_FILE, DISTANCES_FILE = "metrics.json", "distances.npy"


def write_evaluation(directory: Path, evaluation: Evaluation) -> None:
    np.save(directory / DISTANCES_FILE, evaluation.distances.astype(np.float32))
    write_json(directory / METRICS_FILE, {"version": VERSIONS[METRICS_FILE], **evaluation.scores})


def read_scores(directory: Path) -> Scores:
    with open_document(directory / METRICS_FILE, METRICS_FILE, "a run's scores") as scores:
        return {name: value for name, value in scores.items() if name != "version"}


def read_distances(directory: Path) -> Array:
    with wrap_read_errors(path := directory / DISTANCES_FILE, "a run's distances"):
        return np.load(path, allow_pickle=False)


def format_scores(scores: Scores) -> str:
    if "face_mm" not in scores:
        return f"F-score {scores['pixel2mesh']['f_score_tau']:.1f}, chamfer {scores['pixel2mesh']['chamfer']:.3f}"
    head_error = f", head {scores['head_mm']:.2f} mm" if "head_mm" in scores else ""
    return f"Face {scores['face_mm']:.2f} mm{head_error} from the scan"
