"""Run logging: terminal progress bars, timings, warnings, and TensorBoard scalars and images."""

import io
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from tqdm import tqdm

from h3dnet.runs.devices import synchronise_device
from h3dnet.runs.records import flatten_dict


class RunLogger(AbstractContextManager["RunLogger"]):
    """Writes TensorBoard events to `directory`, with file name `suffix`. If None, records only timings and warnings."""

    def __init__(self, directory: Path | None = None, progress: bool = False, suffix: str = "") -> None:
        self.elapsed_seconds: dict[str, float] = {}
        self.warnings: list[str] = []
        self._show_progress = progress
        self._writer: Any = None
        if directory is not None:
            from torch.utils import tensorboard

            self._writer = tensorboard.SummaryWriter(str(directory), filename_suffix=suffix)

    def track_progress[Item](self, items: Iterable[Item], label: str) -> Iterable[Item]:
        return tqdm(items, desc=label, leave=False, disable=None if self._show_progress else True)

    @contextmanager
    def measure_time(self, name: str) -> Iterator[None]:
        """Add the wall-clock time of the block to `elapsed_seconds[name]`."""
        synchronise_device()
        start = time.perf_counter()
        yield
        synchronise_device()
        self.elapsed_seconds[name] = self.elapsed_seconds.get(name, 0) + time.perf_counter() - start

    def log_warnings(self, *messages: str) -> None:
        self.warnings += messages
        for message in messages if self._show_progress else ():
            tqdm.write(f"Warning: {message}", file=sys.stderr)

    def log_scalars(self, group: str, values: Mapping[str, float], step: int) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def log_image(self, name: str, render: Callable[[], np.ndarray], step: int) -> None:
        """Log the array returned by `render`, which is called only if TensorBoard logging is enabled."""
        if self._writer:
            image = Image.fromarray(render())
            image.save(jpeg := io.BytesIO(), "JPEG", quality=90)  # The default PNG encoding is slow and large.
            encoded = Summary.Image(width=image.width, height=image.height, encoded_image_string=jpeg.getvalue())
            self._writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=name, image=encoded)]), step)

    def log_hparams(self, settings: Mapping[str, Any], metrics: Mapping[str, Mapping[str, Any]]) -> None:
        """Log `settings` and `metrics` for the HParams tab. Without an experiment summary, it infers its columns."""
        if self._writer:
            from torch.utils.tensorboard.summary import hparams

            flat = flatten_dict(settings)
            parameters = {key: value if isinstance(value, int | float) else str(value) for key, value in flat.items()}
            for summary in hparams(parameters, {})[1:]:
                self._writer.file_writer.add_summary(summary)
        for group, values in metrics.items():
            scalars = {name: value for name, value in flatten_dict(values).items() if isinstance(value, int | float)}
            self.log_scalars(group, scalars, 0)

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()
