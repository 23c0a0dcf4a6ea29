"""The decoder's losses, optimisers and validation errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d
from torch.optim import AdamW, Muon, Optimizer

from h3dnet.geometry.head_frame import compute_face_radii
from h3dnet.geometry.parts import Part
from h3dnet.predictors.backbone import normalise_pixels
from h3dnet.predictors.decoder import GEOMETRY_STRIDE, PART_STRIDE, DenseDecoder, DenseOutput
from h3dnet.runs.devices import use_reduced_precision
from h3dnet.training.predictor.examples import Example

LOSS_NAMES = ("parts", "canonical", "normals")
GEOMETRY_WEIGHTS = {Part.HAIR: 0.25, Part.CLOTHING: 0.04}  # The other parts have weight 1.
MIN_PIXEL_COUNT = 300.0  # Geometry losses are means per image, whose weight falls below this many labelled pixels.


class Objective(nn.Module):
    def __init__(self, network: DenseDecoder, weights: Mapping[str, float]) -> None:
        super().__init__()
        self.network, self._weights = network, weights

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        """Return the cross-entropy of the parts, and the Laplace negative log-likelihoods of Kendall and Gal (2017)."""
        *batch, gains = tensors
        output, parts, errors = _evaluate_batch(self.network, Example(*batch), gains)
        part_weights = parts.new_tensor([GEOMETRY_WEIGHTS.get(part, 1) for part in Part])
        weights = (errors > 0) * avg_pool2d((parts @ part_weights)[:, None], GEOMETRY_STRIDE // PART_STRIDE)
        sums = (weights * (errors / output.sigmas + output.sigmas.log())).sum(dim=(2, 3))
        canonical, normals = (sums / (weights.sum(dim=(2, 3)) + MIN_PIXEL_COUNT)).mean(dim=0)
        cross_entropy = (output.logits.logsumexp(dim=1) - (output.logits.permute(0, 2, 3, 1) * parts).sum(dim=3)).mean()
        losses = {"parts": cross_entropy, "canonical": canonical, "normals": normals}
        return {name: self._weights.get(name, 1.0) * loss for name, loss in losses.items()}


def _evaluate_batch(network: DenseDecoder, batch: Example, gains: Tensor | float) -> tuple[DenseOutput, Tensor, Tensor]:
    """Return the output, the true part fractions, and the lengths of the two geometry errors (0 where unlabelled)."""
    with use_reduced_precision(batch.image.device):
        output = network(gains * batch.features.float().permute(0, 3, 1, 2), normalise_pixels(batch.image))
    geometry, parts = batch.geometry.permute(0, 3, 1, 2).float(), batch.parts.float()
    squares = (torch.cat([output.canonical, output.normals], dim=1) - geometry.nan_to_num()).square()
    errors = (torch.stack([squares[:, :3].sum(dim=1), squares[:, 3:].sum(dim=1)], dim=1) + 1e-6).sqrt()
    return output, parts / parts.sum(dim=3, keepdim=True), errors * geometry[:, :1].isfinite()


@torch.no_grad()
def compute_validation_errors(network: DenseDecoder, batches: Sequence[Example]) -> dict[str, float]:
    """Return each part's IoU, and on the face the median errors and the mean ratio of error to predicted sigma."""
    device, confusion, rows = next(network.parameters()).device, torch.zeros(len(Part), len(Part)), []
    for batch in (Example._make(tensor.to(device) for tensor in batch) for batch in batches):
        output, parts, errors = _evaluate_batch(network, batch, 1.0)
        pairs = parts.argmax(dim=3) * len(Part) + output.logits.argmax(dim=1)
        confusion += pairs.cpu().flatten().bincount(minlength=len(Part) ** 2).view_as(confusion)
        is_skin = parts[:, :: GEOMETRY_STRIDE // PART_STRIDE, :: GEOMETRY_STRIDE // PART_STRIDE, Part.SKIN] > 0.9
        is_face = is_skin & (compute_face_radii(batch.geometry[..., :3].float()) < 1)
        rows.append(torch.cat([errors, errors / output.sigmas], dim=1).permute(0, 2, 3, 1)[is_face].cpu())
    ious = confusion.diag() / (confusion.sum(dim=0) + confusion.sum(dim=1) - confusion.diag()).clamp(min=1)
    canonical, chords, canonical_ratios, normal_ratios = torch.cat(rows).T
    results = {"canonical_mm": canonical.median(), "normal_deg": (2 * (chords.median() / 2).asin()).rad2deg()}
    results |= {"canonical_sigma_ratio": canonical_ratios.mean(), "normal_sigma_ratio": normal_ratios.mean()}
    results |= {f"{part.name.lower()}_iou": ious[part] for part in Part}
    return {name: round(float(value.nan_to_num()), 3) for name, value in results.items()}


class _ConvolutionMuon(Muon):
    """Muon accepts only matrices, so it updates flattened views of the channels-last convolution kernels."""

    def __init__(self, kernels: Sequence[Tensor], lr: float) -> None:
        self._pairs = [(kernel, _flatten_kernel(kernel.detach())) for kernel in kernels]
        super().__init__(
            [matrix for _, matrix in self._pairs], lr=lr, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"
        )

    def step(self, closure: Any = None) -> Any:
        for kernel, matrix in self._pairs:
            assert kernel.grad is not None
            matrix.grad = _flatten_kernel(kernel.grad.contiguous(memory_format=torch.channels_last))
        return super().step(closure)


def _flatten_kernel(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)


def build_optimisers(network: DenseDecoder, lr_scale: float) -> list[Optimizer]:
    hidden = nn.ModuleList([network.projection, network.trunk, network.reductions, network.blocks])
    kernels = [tensor for tensor in hidden.parameters() if tensor.ndim == 4]
    others = [tensor for tensor in network.parameters() if tensor not in set(kernels)]
    return [AdamW(others, 1.5e-3 * lr_scale, (0.9, 0.99), weight_decay=0), _ConvolutionMuon(kernels, 1.5e-3 * lr_scale)]
