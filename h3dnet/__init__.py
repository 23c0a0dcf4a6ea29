"""3D head reconstruction from a few images. docs/python.md documents this API."""

from importlib import import_module
from typing import Any

from h3dnet.errors import FitError, H3DNetError, InputError

# Imported on first use, so that the command line starts without torch.
_LAZY_EXPORTS = {
    "Reconstruction": "workflows.reconstruction",
    "evaluate": "workflows.evaluate",
    "load_method": "methods.method",
    "load_prior": "prior.prior",
    "load_run": "workflows.reconstruction",
    "load_scene": "workflows.scenes",
    "measure": "workflows.measure",
    "prepare": "workflows.prepare",
    "reconstruct": "workflows.reconstruct",
    "rig": "workflows.rig",
    "synthesize": "workflows.synthesize",
}
__all__ = ["FitError", "H3DNetError", "InputError", *_LAZY_EXPORTS]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'h3dnet' has no attribute {name!r}")
    return getattr(import_module(f"h3dnet.{_LAZY_EXPORTS[name]}"), name)
