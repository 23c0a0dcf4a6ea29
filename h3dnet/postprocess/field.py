"""The fitted field in its mesh's frame and unit, and its serialisation to field.safetensors."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trimesh
from torch import Tensor, nn

from h3dnet.errors import InputError
from h3dnet.fields.sdf import split_chunks
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.head_frame import clip_below_shoulders
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import get_scale, transform_points
from h3dnet.io.saved_head import FIELD_FILE
from h3dnet.prior import mlp_head, warped_head  # noqa: F401 (registers the builtin fields)
from h3dnet.prior.detail import Detail, GridLevel, HullClip
from h3dnet.prior.mesh_shape import MeshShape
from h3dnet.prior.prior import build_network, describe_network
from h3dnet.prior.shape_model import SHAPE_CLASSES, ShapeModel, build_shape, get_registered_name
from h3dnet.runs.files import wrap_read_errors
from h3dnet.runs.settings import TARGET
from h3dnet.runs.tensor_files import read_weights, write_tensors

SPARSE_INDEX_SUFFIX = ".places"


@dataclass(frozen=True)
class Field:
    """Methods accept `points` as an array or a tensor, return the same type, and are differentiable for tensors."""

    shape: ShapeModel
    warp: ShapeModel
    mesh_from_head: Array
    cameras: Cameras | None
    """The refined cameras of the scene's images, in the mesh's frame."""
    contours: Mapping[str, Array] = field(default_factory=dict)
    """Eyelid and lip points, in the head frame."""
    motion_coefficients: Tensor | None = None
    """Per-view pose and expression coefficients."""

    @classmethod
    def from_mesh(cls, mesh: trimesh.Trimesh, mesh_from_head: Array, cameras: Cameras | None = None) -> "Field":
        shape = MeshShape(Surface(transform_points(np.linalg.inv(mesh_from_head), mesh.vertices), mesh.faces))
        return cls(shape, shape, mesh_from_head, cameras)

    def sdf[Values: (Array, Tensor)](self, points: Values) -> Values:
        sdf, frame = clip_below_shoulders(self.shape.sdf) if self.shape.network else self.shape.sdf, self.mesh_from_head
        return self._map_points(lambda chunk: get_scale(frame) * sdf(chunk), points, np.linalg.inv(frame))

    def to_canonical[Values: (Array, Tensor)](self, points: Values) -> Values:
        """Map mesh-frame `points` to the corresponding points of the prior's canonical head, in the head frame."""
        return self._map_points(self.warp.to_canonical, points, np.linalg.inv(self.mesh_from_head))

    def from_canonical[Values: (Array, Tensor)](self, points: Values) -> Values:
        frame = self.shape.latents.new_tensor(self.mesh_from_head, dtype=torch.float64)
        warp = self.warp.from_canonical
        return self._map_points(lambda chunk: transform_points(frame, warp(chunk).double()), points, np.eye(4))

    def _map_points(self, function: Callable[[Tensor], Tensor], points: Any, head_from_input: Array) -> Any:
        inputs = points if isinstance(points, Tensor) else torch.tensor(np.asarray(points, float))
        if inputs.shape[-1:] != (3,):
            raise InputError(f"points must have 3 coordinates in the last axis, got shape {(*inputs.shape,)}.")
        flat = inputs.reshape(-1, 3).to(self.shape.latents.device, torch.float64)
        chunks = split_chunks(transform_points(flat.new_tensor(head_from_input), flat).float())
        outputs = torch.cat([*map(function, chunks)])
        outputs = outputs.view(inputs.shape[:-1] + outputs.shape[1:]).to(inputs.device, torch.result_type(inputs, 1.0))
        return outputs if isinstance(points, Tensor) else outputs.detach().numpy()

    def save(self, directory: Path, notes: Mapping[str, Any]) -> None:
        """Write the field with the prior's weights, so that the file does not depend on the built-in prior."""
        models = {"shape": self.shape} | ({} if self.warp is self.shape else {"warp": self.warp})
        models = {name: model for name, model in models.items() if model.network}  # A MeshShape is saved as the mesh.
        tensors = {f"cameras.{name}": tensor for name, tensor in vars(self.cameras).items()} if self.cameras else {}
        tensors |= {f"contours.{name}": torch.from_numpy(point) for name, point in self.contours.items()}
        tensors |= {} if self.motion_coefficients is None else {"motion": self.motion_coefficients}
        for name, tensor in nn.ModuleDict(models).state_dict().items():
            tensors |= _compress_tensor(name, tensor.cpu())
        configs = {name: _describe_model(model) for name, model in models.items()}
        header = {"format": "field", "models": configs, "notes": notes}
        write_tensors(directory / FIELD_FILE, tensors, header | {"mesh_from_head": self.mesh_from_head.tolist()})

    @classmethod
    def load(cls, directory: Path, mesh: trimesh.Trimesh) -> "Field":
        tensors, header = read_weights(path := directory / FIELD_FILE, "field")

        def select_tensors(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        with wrap_read_errors(path, "an h3dnet field"), torch.random.fork_rng(devices=[]):
            frame = np.array(header["mesh_from_head"], float).reshape(4, 4)
            cameras = Cameras(**camera_tensors) if (camera_tensors := select_tensors("cameras.")) else None
            contours = {name: point.numpy().reshape(3) for name, point in select_tensors("contours.").items()}
            models = {name: _load_model(config, tensors, f"{name}.", path) for name, config in header["models"].items()}
            if "shape" not in models:
                return replace(cls.from_mesh(mesh, frame, cameras), contours=contours)
            shape = models["shape"]
            return cls(shape, models.get("warp", shape), frame, cameras, contours, tensors.get("motion"))


def _compress_tensor(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Compress `tensor` losslessly: residual grids are sparse, and a prior's grids are exact in half precision."""
    indices = tensor.flatten().nonzero()[:, 0]
    if 4 * len(indices) < tensor.numel():
        return {name: tensor.flatten()[indices], name + SPARSE_INDEX_SUFFIX: indices.int()}
    return {name: tensor.half() if tensor.is_floating_point() and tensor.half().to(tensor).equal(tensor) else tensor}


def _load_state(module: nn.Module, tensors: Mapping[str, Tensor], prefix: str) -> None:
    state = {}
    for name, target in module.state_dict().items():
        state[name], indices = tensors[prefix + name], tensors.get(prefix + name + SPARSE_INDEX_SUFFIX)
        if indices is not None:
            state[name] = target.new_zeros(target.numel()).index_copy(0, indices.long(), state[name]).view_as(target)
    module.load_state_dict(state)


def _describe_model(model: ShapeModel) -> dict[str, Any]:
    name, module = get_registered_name(type(model)), type(model).__module__
    identifier = {"name": name} if module.startswith("h3dnet.") else {"name": name, "module": module}
    grids = model.detail and {"levels": list(map(asdict, model.detail.levels)), "cut": asdict(model.detail.cut)}
    return identifier | {"field": asdict(model.settings), "network": describe_network(model.network), "detail": grids}


def _load_model(config: Mapping[str, Any], tensors: Mapping[str, Tensor], prefix: str, path: Path) -> ShapeModel:
    """Rebuild a model of an already imported class. `module` only selects among classes that share a `name`."""
    classes, module = SHAPE_CLASSES.get(config["name"], {}), config.get("module", "h3dnet")
    if not (shape_class := next(iter(classes.values())) if len(classes) == 1 else classes.get(module)):
        raise InputError(f"{path} requires {config['name']} from {module}: import that module first, if it is trusted.")
    _load_state(network := build_network(config["network"]), tensors, f"{prefix}network.")
    model = build_shape(config["field"] | {TARGET: shape_class}, network, torch.device("cpu"))
    if grids := config["detail"]:
        model.detail = Detail([GridLevel(**level) for level in grids["levels"]], HullClip(**grids["cut"]))
    _load_state(model, tensors, prefix)
    model.requires_grad_(False).apply_update(torch.zeros_like(model.latents))
    return model
