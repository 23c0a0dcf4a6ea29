"""Storage of weights and checkpoints as safetensors, a format that executes no code on load."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from h3dnet.errors import InputError
from h3dnet.migrations import VERSIONS, migrate_content
from h3dnet.runs.files import wrap_read_errors, write_bytes


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Save `tensors` as safetensors. `header["format"]` must be a key of `VERSIONS`."""
    header = {"version": VERSIONS[header["format"]], **header}
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(cpu_tensors, metadata={"h3dnet": json.dumps(header)}))


def read_tensors(path: Path, file_format: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with wrap_read_errors(path, f"an h3dnet {file_format}"), safetensors.safe_open(path, framework="pt") as file:
        header = json.loads((file.metadata() or {}).get("h3dnet", "{}"))
        if header.get("format") != file_format:
            raise InputError(f"{path} is not an h3dnet {file_format}.")
        header = migrate_content(path, file_format, header)
        return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118 (not a dict)


def read_weights(path: Path, file_format: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, header = read_tensors(path, file_format)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path} contains non-finite weights.")
    return tensors, header


def write_checkpoint(path: Path, step: int, state: Mapping[str, Tensor]) -> None:
    write_tensors(path, state, {"format": "checkpoint", "step": step})


def read_checkpoint(path: Path) -> tuple[int, dict[str, Tensor]]:
    state, header = read_tensors(path, "checkpoint")
    return int(header["step"]), state


def collect_state(model: nn.Module, optimisers: Sequence[Optimizer] = ()) -> dict[str, Tensor]:
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    for index, optimiser in enumerate(optimisers):
        for parameter, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{index}/{parameter}/{name}": value for name, value in state.items()}
    return tensors


def restore_state(tensors: Mapping[str, Tensor], model: nn.Module, optimisers: Sequence[Optimizer] = ()) -> None:
    """Load the output of `collect_state` into `model` and `optimisers`. Other keys in `tensors` are ignored."""
    model.load_state_dict({key.removeprefix("model/"): tensors[key] for key in tensors if key.startswith("model/")})
    for index, optimiser in enumerate(optimisers):
        state: dict[int, dict[str, Any]] = {}
        for key in (key for key in tensors if key.startswith(f"{index}/")):
            _, parameter, name = key.split("/")
            state.setdefault(int(parameter), {})[name] = tensors[key]
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
