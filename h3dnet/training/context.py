"""Configuration, context and result of a training run. The defaults are in conf/pretrain.yaml."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from h3dnet.runs.logger import RunLogger
from h3dnet.synthetic.facekit import FaceKit
from h3dnet.training.loop import Checkpoint, DistributedContext


@dataclass
class DataSettings:
    people: int  # Number of synthetic subjects.
    samples: int  # Points per synthetic subject, or images for the predictor.
    scan_samples: int  # Points per scan.
    held_out: int  # Number of validation heads; at most a fifth of a directory of scans.
    anchor_heads: int  # Number of synthetic heads rendered for anchor calibration.


@dataclass
class TrainSettings:
    heads: int  # Heads per batch and process.
    points: int  # Points per head in a batch.
    rate: float  # Multiplier of every learning rate.
    checkpoint_every: int


@dataclass
class PretrainJob:
    out: Path
    facekit: Path | None
    scans: Path | None
    meshes: Path | None
    init: str | None
    steps: int
    seed: int
    device: str
    overwrite: bool
    network: Any
    weights: dict[str, float]
    ablation: str
    data: DataSettings
    train: TrainSettings
    cache: Path | None = field(compare=False)
    builtin_prior: str = field(compare=False)
    size: Any = field(compare=False)

    def get_unused_options(self) -> dict[str, str]:
        """Map every setting that has no effect on this job to the reason."""
        kind = self.network["kind"]
        reasons = {"network.": "init= defines the network"} if self.init and kind != "grown" else {}
        if kind not in ("plain", "grown"):
            reasons["size."] = "it applies only to model=h3dnet"
        if kind == "predictor":
            keys = ["train.points", "data.scan_samples", "data.anchor_heads", "ablation"]
            return reasons | dict.fromkeys(keys, "it does not apply to model=predictor")
        if kind == "pixel2mesh":
            keys = ["train.heads", "data.scan_samples", "data.anchor_heads", *([] if self.facekit else ["data.people"])]
            return reasons | dict.fromkeys(keys, "it does not apply to this Pixel2Mesh training")
        keys = ["data.scan_samples"] if self.facekit else ["data.people", "data.samples", "data.anchor_heads"]
        reasons |= dict.fromkeys(keys, "it applies to another data source")
        return reasons | {"ablation": "it applies only to model=pixel2mesh"}


class TrainingContext(NamedTuple):
    job: PretrainJob
    init: Path | None
    facekit: FaceKit | None
    files: Sequence[Path]  # Scans or meshes; empty if `facekit` is set.
    cache: Path
    checkpoint: Checkpoint
    process: DistributedContext
    logger: RunLogger


class TrainingResult(NamedTuple):
    metadata: dict[str, Any]
    summary: str
    save_model: Callable[[Path], None]
