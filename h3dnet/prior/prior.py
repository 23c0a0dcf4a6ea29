"""A trained shape prior and its file format."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from h3dnet.errors import InputError
from h3dnet.fields.head import HeadNetwork, HeadSize
from h3dnet.fields.mlp import MlpSize, SdfMlp
from h3dnet.fields.sdf import Decoder
from h3dnet.geometry.arrays import Array
from h3dnet.prior.hairstyles import Hairstyles
from h3dnet.runs import limits
from h3dnet.runs.files import to_path, wrap_read_errors
from h3dnet.runs.resources import get_resource_path
from h3dnet.runs.settings import parse_config
from h3dnet.runs.tensor_files import read_weights, write_tensors

YAWS_DEG = np.arange(-60.0, 61, 15)
HALF_PRECISION = {"fine.coefficients", "eyelids.coefficients"}
NETWORKS: dict[str, tuple[Any, Any]] = {"warp": (HeadNetwork, HeadSize), "plain": (SdfMlp, MlpSize)}


class Anchors(NamedTuple):
    """Positions of the face detector's landmarks on the canonical head, as a function of yaw."""

    points: Array
    """Yaw x 468 x 3, in the head frame."""
    spreads: Array
    """Yaw x 468: typical image-plane distance in mm between a detected landmark and its anchor."""

    def interpolate_yaw(self, yaw_deg: float) -> tuple[Array, Array]:
        weights = np.array([np.interp(yaw_deg, YAWS_DEG, row) for row in np.eye(len(YAWS_DEG))])
        return np.tensordot(weights, self.points, 1), weights @ self.spreads


def build_network(settings: Mapping[str, Any]) -> Decoder:
    if settings["kind"] not in NETWORKS:
        raise InputError(f"network.kind={settings['kind']} is unknown: use {' or '.join(NETWORKS)}.")
    network_class, size_class = NETWORKS[settings["kind"]]
    size = {name: value for name, value in settings.items() if name != "kind"}
    largest = max(1000 / value if name.endswith("_mm") else value for name, value in size.items())
    limits.LAYER.check_size(largest, "The network")
    return network_class(parse_config(size_class, size))


def describe_network(network: Decoder) -> dict[str, Any]:
    return {"kind": network.kind, **asdict(network.size)}


@dataclass(frozen=True)
class Prior:
    network: Decoder
    landmarks: Mapping[str, Array]
    """Named points of the canonical head."""
    anchors: Anchors
    metadata: Mapping[str, Any]
    """Training settings and held-out error."""
    hairstyles: Hairstyles | None = None

    def save(self, path: Path) -> None:
        state = self.network.state_dict()
        weights = {name: value.half() if name in HALF_PRECISION else value for name, value in state.items()}
        anchors = {f"anchors.{name}": torch.from_numpy(value).float() for name, value in self.anchors._asdict().items()}
        if self.hairstyles:
            weights |= {"hairstyles.codes": self.hairstyles.codes.half(), "hairstyles.styles": self.hairstyles.styles}
        landmarks = {name: point.round(3).tolist() for name, point in self.landmarks.items()}
        header = {"network": describe_network(self.network), "landmarks": landmarks, "card": self.metadata}
        write_tensors(path, weights | anchors, {"format": "prior", **header})


def get_builtin_prior_path(name: str = "head") -> Path:
    if not (path := get_resource_path("priors") / f"{name}.safetensors").is_file():
        raise InputError(f"{path} is not a builtin prior: train a prior and pass it as prior=FILE.")
    return path


def load_prior(path: Path | str | None = None) -> Prior:
    """Load the prior at `path`, or the builtin prior if `path` is None."""
    path = to_path(path or get_builtin_prior_path(), "A prior")
    tensors, header = read_weights(path, "prior")
    with wrap_read_errors(path, "an h3dnet prior"), torch.random.fork_rng(devices=[]):
        anchors = Anchors(*(tensors.pop(f"anchors.{name}").double().numpy() for name in Anchors._fields))
        network, hairstyles = build_network(header["network"]), None
        if "hairstyles.codes" in tensors:
            codes, styles = tensors.pop("hairstyles.codes").float(), tensors.pop("hairstyles.styles").long()
            hairstyles = Hairstyles(codes.view(len(styles), network.size.cover), styles)
        network.load_state_dict(tensors)
        landmarks = {name: np.array(point) for name, point in header["landmarks"].items()}
        return Prior(network.requires_grad_(False), landmarks, anchors, header["card"], hairstyles)
