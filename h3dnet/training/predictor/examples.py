"""Training examples: a synthetic portrait, its labels and its frozen backbone features, cached one per file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from h3dnet.predictors.backbone import Backbone, normalise_pixels
from h3dnet.runs.tensor_files import read_tensors, write_tensors
from h3dnet.synthetic.portraits.sampler import Portrait

FEATURE_DROPOUT = 0.1


class Example(NamedTuple):
    """One example or a batch, with channels last and in the compact types of the cache."""

    image: Tensor
    features: Tensor
    parts: Tensor  # Fractions of 255.
    geometry: Tensor

    @classmethod
    def from_portrait(cls, portrait: Portrait, backbone: Backbone, device: torch.device) -> "Example":
        image = torch.from_numpy(portrait.image)
        features = backbone.extract_features(normalise_pixels(image[None].to(device)))[0].to(torch.float8_e4m3fn)
        maps = features, (255 * portrait.parts).round().byte(), portrait.geometry.half()
        return cls(image, *(values.permute(1, 2, 0) for values in maps))

    def to_file(self, path: Path) -> None:
        write_tensors(path, self._asdict(), {"format": "example"})


def load_batch(paths: Sequence[Path]) -> Example:
    examples = [read_tensors(path, "example")[0] for path in paths]
    return Example._make(torch.stack([example[name] for example in examples]) for name in Example._fields)


def sample_batch(paths: Sequence[Path], count: int, rng: np.random.Generator) -> list[Tensor]:
    """Return `count` examples, and the dropout gains of their feature channels."""
    batch = load_batch([paths[index] for index in rng.integers(len(paths), size=count)])
    is_kept = rng.random((count, batch.features.shape[-1], 1, 1)) > FEATURE_DROPOUT
    return [*batch, torch.from_numpy(is_kept) / (1 - FEATURE_DROPOUT)]
