"""Parsing of YAML values into config dataclasses, and validation of their values."""

from collections.abc import Collection, Mapping, Sized
from dataclasses import asdict, fields, is_dataclass
from importlib import import_module
from typing import Any, cast, get_args, get_origin

import numpy as np
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from h3dnet.errors import InputError

TARGET = "_target_"


def validate_positive(settings: Mapping[str, Any], prefix: str = "") -> None:
    for name, value in settings.items():
        if is_dataclass(value) and not isinstance(value, type):
            validate_positive(asdict(value), f"{prefix}{name}.")
        elif not value > 0:
            raise InputError(f"{prefix}{name}={value} must be positive.")


def validate_config(settings: Any, may_be_zero: tuple[str, ...], prefix: str) -> None:
    """Require every number in the dataclass `settings` to be positive. Names that end in `may_be_zero` allow 0."""
    _validate_tuple_lengths(type(settings), vars(settings), prefix)
    for field in fields(settings):
        value, name = getattr(settings, field.name), f"{prefix}{field.name}"
        if is_dataclass(value):
            validate_config(value, may_be_zero, f"{name}.")
        elif not (field.name.endswith(may_be_zero) and value == 0):
            for number in np.hstack([1, *value]) if isinstance(value, list | tuple) else [value]:
                validate_positive({name: number})


def validate_ranges(ranges: Mapping[str, tuple[float, float]], **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not ranges[name][0] <= value <= ranges[name][1]:
            raise InputError(f"{name}={value} must be from {ranges[name][0]:g} to {ranges[name][1]:g}.")


def validate_weights(weights: Mapping[str, float], losses: Collection[str], option: str) -> None:
    if unknown := [name for name in weights if name not in losses]:
        raise InputError(f"{option}.{unknown[0]} matches no loss: the losses are {', '.join(losses) or 'fixed'}.")
    if negative := [name for name, weight in weights.items() if not weight >= 0]:
        raise InputError(f"{option}.{negative[0]} must not be negative.")


def parse_config[Settings](config_type: type[Settings], values: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Validate `values` against the dataclass `config_type` and return an instance."""
    if TARGET in values:  # Copying a DictConfig unescapes "\${", which the merge would then interpolate.
        values = {name: value for name, value in values.items() if name != TARGET}
    _validate_tuple_lengths(config_type, values, prefix)
    try:
        return cast(Settings, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(config_type), values)))
    except MissingMandatoryValue as error:
        raise InputError(f"{prefix}{error.full_key}= is required.") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{prefix}{error.full_key}: {str(error).splitlines()[0]}.") from error


def _validate_tuple_lengths(config_type: Any, values: Mapping[Any, Any], prefix: str) -> None:
    """Check the lengths of tuple fields. OmegaConf also checks them, but its error omits the field name."""
    for field in (field for field in fields(config_type) if field.name in values):
        value, item_types = values[field.name], get_args(field.type)
        is_fixed_tuple = get_origin(field.type) is tuple and ... not in item_types
        if is_dataclass(field.type) and isinstance(value, Mapping):
            _validate_tuple_lengths(field.type, value, f"{prefix}{field.name}.")
        elif is_fixed_tuple and not (isinstance(value, Sized) and len(value) == len(item_types)):
            raise InputError(f"{prefix}{field.name} must be a list of {len(item_types)} numbers.")


def resolve_target[Settings](base: type[Settings], values: object, option: str) -> type[Settings]:
    """Return the subclass of `base` in `values["_target_"]`, which is a class or a dotted import path."""
    target = name = values.get(TARGET) if isinstance(values, Mapping) else None
    if isinstance(name, str):
        try:
            target = getattr(import_module(name.rpartition(".")[0]), name.rpartition(".")[2])
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"{option}.{TARGET}={name} cannot be imported ({error}): install its package.") from error
    if not (isinstance(target, type) and issubclass(target, base)):
        raise InputError(f"{option} must be a {base.__name__}, or have a {TARGET} that names a subclass.")
    return target


def instantiate_config[Settings](base: type[Settings], values: Any, option: str) -> Settings:
    """Build the `_target_` dataclass from `values`, or return `values` if it is already an instance of `base`."""
    if isinstance(values, base):
        return values
    return parse_config(resolve_target(base, values, option), values, f"{option}.")
