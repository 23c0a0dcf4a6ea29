"""The `Method` base class: a dataclass of settings that turns `Observations` into a `FittedHead`."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from h3dnet.errors import InputError
from h3dnet.fitting.patches import Matches
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.arrays import Array
from h3dnet.io.scene import Scene
from h3dnet.preprocess.observations import Observations, build_observations
from h3dnet.prior.prior import Prior, get_builtin_prior_path, load_prior
from h3dnet.prior.shape_model import ShapeModel
from h3dnet.runs.configs import build_search_path, compose_config, quote_value, translate_hydra_errors
from h3dnet.runs.files import to_path
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.settings import instantiate_config


@dataclass(frozen=True)
class FitOptions:
    prior: Any = None
    steps: int | None = None
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    logger: RunLogger = field(default_factory=RunLogger)
    checkpoint: Path | None = None
    on_stage: "Callable[[FittedHead], None] | None" = None


@dataclass(frozen=True)
class FittedHead:
    """The result of a method, in the head frame."""

    shape: ShapeModel
    views: PosedViews
    """Holds the refined cameras."""
    canonical_landmarks: Mapping[str, Array]
    """Empty if the subject is not a head."""
    warp: ShapeModel | None = None
    """The model that maps `canonical_landmarks` to the subject, or None if no warp is reliable."""
    matches: Matches | None = None
    is_complete: bool = True
    """False if the schedule was shortened so much that poor overlap with a mask does not indicate a bad mask."""
    solver_summary: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Method:
    name: str

    @property
    def prior_file(self) -> Path:
        """Path of the builtin prior. A method without a shape prior uses it only to locate the head."""
        return get_builtin_prior_path()

    def open_prior(self, prior: Any) -> Any:
        """Return `prior` if it is already loaded. Otherwise load that path, or `prior_file` if it is None."""
        return prior if isinstance(prior, Prior) else load_prior(prior or self.prior_file)

    def observe_scene(self, scene: Scene, prior: Any) -> Observations:
        return build_observations(scene, prior.anchors)

    def reconstruct(self, observations: Observations, options: FitOptions = FitOptions()) -> FittedHead:
        raise NotImplementedError

    def get_unused_options(self) -> dict[str, str]:
        """Map the options of `reconstruct` that this method ignores to the reason."""
        return {"size.": "only the methods h3dnet and idr have a size"}


def load_method_config(name: str, size: str, directories: Sequence[Path] = ()) -> Any:
    overrides = f"method={quote_value(name)}", f"size={quote_value(size)}"
    config = compose_config("reconstruct", [*build_search_path(directories), *overrides])
    with translate_hydra_errors():
        return OmegaConf.to_container(config.method, resolve=True)


def load_method(name: str = "fast", size: str = "full", *, config_dir: Path | str | None = None) -> Method:
    """Load the method that `method=`, `size=` and `--config-dir` select on the command line."""
    if not isinstance(name, str) or not isinstance(size, str):
        raise InputError(f"The method's name and size must be strings, got name={name!r} and size={size!r}.")
    if config_dir:
        return resolve_method(load_method_config(name, size, [to_path(config_dir, "config_dir")]))
    return deepcopy(_load_builtin_method(name, size))


@cache
def _load_builtin_method(name: str, size: str) -> Method:
    return resolve_method(load_method_config(name, size))


def resolve_method(method: object) -> Method:
    """Build a method from a name or a config. An instance may have been mutated, so it is validated again."""
    if isinstance(method, str):
        return load_method(method)
    return replace(method) if isinstance(method, Method) else instantiate_config(Method, method, "method")
