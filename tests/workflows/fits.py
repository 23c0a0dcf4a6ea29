"""Low-resolution fits. A sparse fit is for tests that do not measure the accuracy of the shape."""

from dataclasses import replace

import h3dnet
from tests.shapes import load_coarse_method

SPACING_MM = 7
_METHOD = h3dnet.load_method()
_STAGE_GROUPS = {"camera_init": _METHOD.camera_init, "stages": _METHOD.stages}
SPARSE_OPTIONS = [
    f"method.{group}.{name}.spacing_mm={SPACING_MM}" for group, stages in _STAGE_GROUPS.items() for name in stages
]
"""The command-line equivalent of `load_sparse_method`."""
ONE_STEP_OPTIONS = ["steps=1", "cell_mm=8", *(f"method.camera_init.{name}.steps=0" for name in _METHOD.camera_init)]
"""Also skips the initialisation of uncalibrated cameras."""


def load_sparse_method(name="fast"):
    method = h3dnet.load_method(name)
    for stages in (method.camera_init, method.stages):
        stages.update({key: replace(stage, spacing_mm=SPACING_MM) for key, stage in stages.items()})
    return method


def fit_coarse_head(scene, name="fast"):
    """Fit with one step per stage, which is accurate enough to compare face errors."""
    method = load_coarse_method(name)
    return h3dnet.reconstruct(scene, method, steps=len(method.stages), cell_mm=4)


def fit_sparse_head(scene, steps=1, cell_mm=6, **options):
    return h3dnet.reconstruct(scene, load_sparse_method(), steps=steps, cell_mm=cell_mm, **options)
