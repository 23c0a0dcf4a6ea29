"""A mock CUDA device: tensors are tagged CPU tensors, and operations that CUDA would reject raise an error."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from h3dnet.runs.kernels import get_common_device

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
ATOMIC_OPS = {"index_add", "index_add_", "scatter_add", "scatter_add_"}


def iter_tensors(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from iter_tensors(*(value.values() if isinstance(value, dict) else value))


def is_on_cuda(tensor):
    return getattr(tensor.untyped_storage(), "is_mock_cuda", False)


def tag_tensors(result, is_cuda):
    for tensor in iter_tensors(result):
        tensor.untyped_storage().is_mock_cuda = is_cuda
    return result


class KernelMode(TorchDispatchMode):
    """Intercepts every operation, including those of backward passes."""

    count, function_name = 0, ""
    in_cuda_call = False
    """True during a call with CUDA arguments: torch creates temporaries on their real device, the CPU, untagged."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        tensors = list(iter_tensors(args, kwargs))
        is_cuda = any(map(is_on_cuda, tensors)) if tensors else self.in_cuda_call
        if is_cuda and name not in ("copy_", "_has_compatible_shallow_copy_type"):
            self.count += 1
            checked = [args[0], *args[2:3]] if name in INDEXING_OPS else tensors  # CUDA accepts CPU indices.
            if (self.function_name, name) == ("__setitem__", "index_fill_"):  # Torch builds this index from a list.
                checked = args[:1]
            if cpu_tensors := [tensor for tensor in checked if tensor.ndim and not is_on_cuda(tensor)]:
                raise RuntimeError(f"{name} mixes CUDA tensors with a CPU tensor of shape {cpu_tensors[0].shape}.")
            if kwargs.get("generator"):
                raise RuntimeError(f"{name} samples on CUDA with a CPU generator.")
            if name in ATOMIC_OPS and not torch.are_deterministic_algorithms_enabled():
                raise RuntimeError(f"{name} is nondeterministic on CUDA.")
        result = operation(*args, **kwargs)
        return tag_tensors(result, True) if is_cuda and name != "copy_" else result


class DeviceMode(TorchFunctionMode):
    """Intercepts Python-level calls before a CPU-only build of torch can reject them."""

    def __init__(self, kernels):
        self.kernels = kernels

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        is_cuda = bool(args) and isinstance(args[0], Tensor) and is_on_cuda(args[0])
        if function == Tensor.device.__get__:
            return CUDA if is_cuda else CPU
        if name in ("numpy", "__array__") and is_cuda:
            raise TypeError("A CUDA tensor cannot be converted to a NumPy array: call .cpu() first.")
        if name in ("cpu", "to"):
            other, copy = next(iter_tensors(args[1:]), None), kwargs.pop("copy", False)
            device, dtype, *_ = (CPU, None) if name == "cpu" else torch._C._nn._parse_to(*args[1:], **kwargs)
            to_cuda = is_on_cuda(other) if other is not None else is_cuda if device is None else device.type == "cuda"
            converted = args[0].to(dtype or args[0].dtype, copy=copy)
            return converted if to_cuda == is_cuda else DeviceTransfer.apply(converted, to_cuda)
        to_cuda = is_cuda if name.startswith("new_") else None
        if kwargs.get("device") is not None:
            to_cuda, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
        self.kernels.function_name = name
        self.kernels.in_cuda_call = any(map(is_on_cuda, iter_tensors(args, kwargs)))
        try:
            result = function(*args, **kwargs)
        finally:
            self.kernels.in_cuda_call = False
        return result if to_cuda is None or name == "_parse_to" else DeviceTransfer.apply(result, to_cuda)


class DeviceTransfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, is_cuda):
        context.was_cuda = is_on_cuda(tensor)
        return tag_tensors(tensor.clone(), is_cuda)

    @staticmethod
    def backward(context, gradient):
        return tag_tensors(gradient.clone(), context.was_cuda), None


@contextmanager
def mock_cuda():
    """Yield a KernelMode: `count` is the number of CUDA operations, and `synchronize` records its calls."""
    cuda_functions = {
        "device_count": lambda: 1,
        "get_device_capability": lambda _: (7, 5),
        "device": lambda _: nullcontext(),
    }
    with (
        patch.multiple(torch.cuda, **cuda_functions),
        patch("torch.cuda.synchronize") as synchronize,
        # The wrapped function still rejects mixed devices.
        patch("h3dnet.runs.kernels.get_common_device", lambda tensors: get_common_device(tensors) and CPU),
        KernelMode() as kernels,
        DeviceMode(kernels),
    ):
        kernels.synchronize = synchronize
        yield kernels
