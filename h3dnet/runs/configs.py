"""Hydra config composition from conf/ and user config directories, shared by the CLI and the Python API."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from h3dnet.errors import InputError
from h3dnet.runs.resources import get_resource_path

_COMPOSE_LOCK = threading.Lock()


@contextmanager
def translate_hydra_errors() -> Iterator[None]:
    """Re-raise Hydra, OmegaConf and YAML exceptions as a single-line InputError."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        choices = f": use {', '.join(error.options)}" if error.options else ""
        raise InputError(f"{group}={name} is unknown{choices}.") from error
    except OverrideParseException as error:
        hint = "put its value in quotes, as in \"name='a (b)'\""
        raise InputError(f"{error.override} cannot be parsed: {hint}.") from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise InputError(" ".join(str(error).partition("Config search path")[0].split())) from error


def compose_config(command: str, overrides: Sequence[str], with_hydra: bool = False) -> DictConfig:
    with _COMPOSE_LOCK:
        # GlobalHydra is a singleton that a sweep or the caller's Hydra application may already have initialised.
        previous_hydra, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
        try:
            with translate_hydra_errors(), hydra.initialize_config_dir(str(get_resource_path("conf"))):
                return hydra.compose(command, list(overrides), return_hydra_config=with_hydra)
        finally:
            GlobalHydra.instance().hydra = previous_hydra


def quote_value(text: str) -> str:
    """Quote `text` as a literal override value, escaping quotes for Hydra and interpolations for OmegaConf."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda match: 2 * match[1] + ("\\'" if match[2] else ""), text) + "'"


def build_search_path(directories: Sequence[Path]) -> list[str]:
    """Return the hydra.searchpath override for `directories`. Reject files that a built-in config would shadow."""
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"The config path {directory} is not a directory.")
        for path in directory.glob("*/**/*.yaml"):
            if (get_resource_path("conf") / path.relative_to(directory)).exists():
                raise InputError(f"{path} has the name of a built-in config file: rename it.")
    urls = ",".join(quote_value(f"file://{directory.resolve()}") for directory in directories)
    return [f"hydra.searchpath=[{urls}]"] if directories else []
