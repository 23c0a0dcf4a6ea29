"""Conversion of shell arguments to Hydra's override grammar."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path

from h3dnet.errors import InputError, build_unknown_name_error
from h3dnet.runs.configs import quote_value

PATH_OPTIONS = {"scene", "input", "out", "mesh", "landmarks", "prior", "runs", "run", "card"}
PATH_OPTIONS |= {"facekit", "scans", "meshes", "cache", "init"}
TEXT_OPTIONS = {"label", "method.name", "tag"}
BOOL_OPTIONS = {"overwrite", "export", "curve", "face_only", "cut_at_neck"}
POSITIONAL_OPTIONS = ("scene", "input", "runs", "run", "mesh")
"""A positional path sets the first of these options that the command accepts."""
SWEEP_FLAGS, CONFIG_FLAGS = ("-m", "--multirun"), ("-cd", "--config-dir")
HYDRA_FLAGS = dict.fromkeys([*SWEEP_FLAGS, "--resolve", "--hydra-help"], 0)  # Flag -> argument count.
HYDRA_FLAGS |= dict.fromkeys(["-c", "--cfg", "-p", "--package", "-i", "--info"], 1)


def split_config_directories(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Return the values of `--config-dir` and the remaining arguments."""
    directories, remaining, tokens = [], [], iter(arguments)
    for argument in tokens:
        flag, separator, value = argument.partition("=")
        if flag not in CONFIG_FLAGS:
            remaining.append(argument)
        elif value := value if separator else next(tokens, ""):
            directories.append(Path(value).expanduser())
        else:
            raise InputError(f"{flag} requires a directory.")
    return directories, remaining


def normalise_arguments(arguments: Sequence[str], options: Collection[str]) -> list[str]:
    """Convert `arguments` to name=value: `--scene x` and the positional path `x` both become scene=x."""
    result, tokens = [], iter(arguments)
    for argument in tokens:
        flag, separator, value = argument.partition("=")
        if flag in HYDRA_FLAGS:
            result += [argument, *(islice(tokens, HYDRA_FLAGS[flag]) if not separator else ())]
        elif argument.startswith("-"):
            if (name := flag.lstrip("-").replace("-", "_")) not in options and not name.startswith("hydra"):
                raise build_unknown_name_error("option", name, options)
            result.append(f"{name}={value if separator else 'true' if name in BOOL_OPTIONS else next(tokens, '')}")
        elif (separator and not os.path.lexists(argument)) or re.fullmatch(r"~[\w.]+", argument):
            result.append(argument)
        else:
            result.append(f"{_get_positional_option(argument, [*result, *arguments], options)}={argument}")
    return result


def _get_positional_option(path: str, arguments: Iterable[str], options: Collection[str]) -> str:
    used_options = {arg.partition("=")[0].lstrip("-") for arg in arguments if "=" in arg or arg.startswith("--")}
    option = next((name for name in POSITIONAL_OPTIONS if name in options), "out")
    if option == "out" or option in used_options or not os.path.lexists(path):
        example = f"{'out' if option in used_options else option}={path}"
        raise InputError(f"Argument '{path}' is ambiguous: pass options as name=value, such as {example}.")
    return option


def to_override(argument: str, options: Collection[str], is_sweep: bool) -> str:
    """Validate the option name, and quote path and text values so that Hydra parses them as strings."""
    name, separator, value = argument.partition("=")
    if not separator or name.startswith(("+", "~", "-", "hydra")):
        return argument
    if name not in options:
        raise build_unknown_name_error("option", name, options)
    if not value:
        raise InputError(f"{name}= requires a value.")
    if name in PATH_OPTIONS and value != "null":
        return build_override(name, split_paths(value, is_sweep and name != "out"))
    if name in TEXT_OPTIONS and value != "null":
        is_list = is_sweep and _strip_quotes(value) == value and ", " not in value
        return build_override(name, map(_strip_quotes, value.split(",") if is_list else [value]))
    return argument


def reject_multiple_values(overrides: Iterable[str]) -> None:
    """Raise InputError for a comma-separated value, which is valid only in a sweep."""
    for name, _, value in (override.partition("=") for override in overrides):
        if "," in value and not re.search(r"[\[{'\"]", value):
            raise InputError(f"{name}={value} has multiple values: add -m to sweep, or pass a list: {name}=[{value}].")


def split_paths(value: str, is_sweep: bool) -> list[Path]:
    """In a sweep, split `value` at commas unless `value` itself is an existing path."""
    is_list = is_sweep and not Path(value).expanduser().exists()
    return [Path(path).expanduser() for path in (value.split(",") if is_list else [value])]


def build_override(name: str, values: Iterable[Path | str]) -> str:
    return f"{name}=" + ",".join(quote_value(str(value)) for value in values)


def _strip_quotes(text: str) -> str:
    """Remove enclosing quotes, which users may have added for Hydra."""
    return match[2] if (match := re.fullmatch(r"(['\"])(.*)\1", text)) else text
