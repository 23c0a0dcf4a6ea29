"""The Pixel2Mesh reconstruction method and its weights file."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.surface import Surface
from h3dnet.io.scene import Scene
from h3dnet.methods.method import FitOptions, FittedHead, Method
from h3dnet.methods.pixel2mesh.crops import FRAME_FROM_OBJECT, Crops, crop_views
from h3dnet.methods.pixel2mesh.network import Pixel2Mesh, Pixel2MeshSize
from h3dnet.preprocess.head_pose import HeadPose
from h3dnet.preprocess.observations import Observations
from h3dnet.prior.mesh_shape import MeshShape
from h3dnet.prior.prior import get_builtin_prior_path, load_prior
from h3dnet.runs import limits
from h3dnet.runs.files import to_path, wrap_read_errors
from h3dnet.runs.settings import parse_config
from h3dnet.runs.tensor_files import read_weights, write_tensors

FORMAT = "Pixel2Mesh model"


@dataclass(frozen=True)
class Pixel2MeshModel:
    network: Pixel2Mesh
    is_head_model: bool  # If false, it was trained on unit-size objects and skips face detection.
    metadata: Mapping[str, Any]  # Training summary and validation errors.

    def to_file(self, path: Path) -> None:
        header: dict[str, Any] = {"format": FORMAT, "network": asdict(self.network.size)}
        header |= {"of_heads": self.is_head_model, "card": self.metadata}
        write_tensors(path, self.network.state_dict(), header)

    @classmethod
    def from_file(cls, path: Path) -> "Pixel2MeshModel":
        tensors, header = read_weights(path, FORMAT)
        with wrap_read_errors(path, f"an h3dnet {FORMAT}"), torch.random.fork_rng(devices=[]):
            limits.LAYER.check_size(header["network"]["width"] * header["network"]["depth"], path)
            network = Pixel2Mesh(parse_config(Pixel2MeshSize, header["network"]), tensors["vertices"], tensors["faces"])
            network.load_state_dict(tensors)
            return cls(network.requires_grad_(False), header["of_heads"], header["card"])


@torch.no_grad()
def predict_mesh(network: Pixel2Mesh, crops: Crops) -> Surface:
    device = network.vertices.device
    graph, _, vertices = network(Crops(crops.pixels.to(device), crops.cameras.to(device, torch.float32)))[-1]
    return Surface(vertices.cpu().numpy(), graph.faces.cpu().numpy())


@dataclass
class ForwardPass(Method):
    pixel_mm: float

    @property
    def prior_file(self) -> Path:
        return get_builtin_prior_path("pixel2mesh")

    def open_prior(self, prior: Any) -> Pixel2MeshModel:
        if isinstance(prior, Pixel2MeshModel):
            return prior
        return Pixel2MeshModel.from_file(to_path(prior or self.prior_file, f"The prior of {self.name}"))

    def observe_scene(self, scene: Scene, prior: Pixel2MeshModel) -> Observations:
        if prior.is_head_model:
            return super().observe_scene(scene, load_prior())
        pose = HeadPose(np.linalg.inv(FRAME_FROM_OBJECT), [], scale_is_known=True)
        return replace(Observations.from_head_pose(scene, pose), shows_head=False)

    def reconstruct(self, observations: Observations, options: FitOptions = FitOptions()) -> FittedHead:  # noqa: B008
        model, head_from_world = self.open_prior(options.prior), np.linalg.inv(observations.head_pose.world_from_head)
        with options.logger.measure_time("fit"):
            crops = crop_views(observations.scene, head_from_world)
            shape = MeshShape(predict_mesh(deepcopy(model.network).to(options.device), crops)).to(options.device)
        views = PosedViews.from_observations(observations, options.device, self.pixel_mm)
        return FittedHead(shape, views, load_prior().landmarks if model.is_head_model else {})

    def get_unused_options(self) -> dict[str, str]:
        reason = f"{self.name} is feed-forward and outputs a fixed mesh topology"
        return super().get_unused_options() | dict.fromkeys(["steps", "cell_mm", "curve"], reason)
