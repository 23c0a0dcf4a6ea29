"""The training loop, with bit-exact resumption and data parallelism under torchrun."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn

from h3dnet.errors import FitError
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.tensor_files import collect_state, read_checkpoint, restore_state, write_checkpoint

WARMUP_FRACTION = 0.02


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    def get_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.world_size]

    def broadcast_flag(self, flag: bool) -> bool:
        """Return the `flag` of rank 0 on every rank."""
        tensor = torch.tensor(int(flag), device=self.device)
        if self.world_size > 1:
            distributed.broadcast(tensor, src=0)
        return bool(tensor)

    def wait_for_all(self) -> None:
        if self.world_size > 1:
            distributed.barrier()


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # The timeout is long because other ranks block while rank 0 runs validation and anchor calibration.
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=12))
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def compute_lr_factor(progress: float) -> float:
    """Return the learning rate multiplier at `progress` in [0, 1]: linear warm-up and cosine decay."""
    return min(progress / WARMUP_FRACTION, 1) * (0.505 + 0.495 * math.cos(math.pi * progress))


class Checkpoint(NamedTuple):
    path: Path
    on_written: Callable[[], None] = lambda: None


@dataclass
class Trainer:
    """`objective` maps a batch to named losses. A batch depends only on the seed, step and rank."""

    objective: nn.Module
    optimisers: Sequence[torch.optim.Optimizer]
    sample_batch: Callable[[np.random.Generator], Sequence[Tensor]]
    checkpoint: Checkpoint
    process: DistributedContext
    logger: RunLogger
    on_step_end: Callable[[], None] = lambda: None

    def run_steps(
        self, max_steps: int, seed: int, checkpoint_interval: int, on_checkpoint: Callable[[int], None]
    ) -> None:
        """Train up to `max_steps`, resuming from the checkpoint if it exists. Only rank 0 calls `on_checkpoint`."""
        last_step = 0
        if self.checkpoint.path.exists():
            last_step, state = read_checkpoint(self.checkpoint.path)
            restore_state(state, self.objective, self.optimisers)
        groups = [(group, group["lr"]) for optimiser in self.optimisers for group in optimiser.param_groups]
        model = nn.parallel.DistributedDataParallel(self.objective) if self.process.world_size > 1 else self.objective
        for step in self.logger.track_progress(range(last_step + 1, max_steps + 1), "Training"):
            batch = self.sample_batch(np.random.default_rng([seed, step, self.process.rank]))
            losses = model(*(tensor.to(self.process.device) for tensor in batch))
            model.zero_grad()
            total_loss = torch.stack(list(losses.values())).sum()
            if not total_loss.isfinite():
                raise FitError(f"Training diverged at step {step}: the loss is not finite. Reduce train.rate.")
            total_loss.backward()
            for group, base_lr in groups:
                group["lr"] = base_lr * compute_lr_factor(step / max_steps)
            for optimiser in self.optimisers:
                optimiser.step()
            self.on_step_end()
            if step % 20 == 0 or step == max_steps:
                self.logger.log_scalars("loss", {name: loss.item() for name, loss in losses.items()}, step)
            if self.process.rank == 0 and (step % checkpoint_interval == 0 or step == max_steps):
                write_checkpoint(self.checkpoint.path, step, collect_state(self.objective, self.optimisers))
                self.checkpoint.on_written()
                on_checkpoint(step)
