"""Frozen patch features from DINOv2 ViT-S/14 (Oquab et al., 2023), evaluated from its published weights."""

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from h3dnet.predictors.model_files import BACKBONE, get_model_path
from h3dnet.runs.devices import get_fast_dtype
from h3dnet.runs.threads import Memo

PATCH_SIZE, WIDTH, HEAD_COUNT, FEATURE_LAYERS = 14, 384, 6, (6, 9, 12)
FEATURE_COUNT = WIDTH * len(FEATURE_LAYERS)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BACKBONES = Memo()


def normalise_pixels(images: Tensor) -> Float[Tensor, "batch 3 height width"]:
    """Convert 8-bit `images` of shape (batch, height, width, 3) to the backbone's input."""
    pixels = images / 255
    return ((pixels - pixels.new_tensor(MEAN)) / pixels.new_tensor(STD)).permute(0, 3, 1, 2)


class Backbone:
    """A functional forward pass. Importing transformers for it would take longer than a few images do."""

    def __init__(self, weights: dict[str, Tensor], device: torch.device) -> None:
        self._dtype = get_fast_dtype(device)
        self._weights = {name: tensor.to(device, self._dtype) for name, tensor in weights.items()}
        self._positions = weights["embeddings.position_embeddings"].to(device)

    @torch.no_grad()
    def extract_features(self, pixels: Float[Tensor, "batch 3 height width"]) -> Float[Tensor, "batch feature y x"]:
        """Return the normalised patch tokens of FEATURE_LAYERS, concatenated."""
        embedding = self._get_parameters("embeddings.patch_embeddings.projection")
        patches = functional.conv2d(pixels.to(self._dtype), *embedding, stride=PATCH_SIZE)
        positions = self._positions[:, 1:].mT.unflatten(2, (round(self._positions.shape[1] ** 0.5), -1))
        patches = patches + functional.interpolate(positions, patches.shape[2:], mode="bicubic")
        class_token = self._weights["embeddings.cls_token"] + self._positions[:, :1]
        tokens, features = torch.cat([class_token.expand(len(pixels), -1, -1), patches.flatten(2).mT], dim=1), []
        for layer in range(max(FEATURE_LAYERS)):
            tokens = self._apply_block(tokens, f"encoder.layer.{layer}")
            if layer + 1 in FEATURE_LAYERS:
                features.append(functional.layer_norm(tokens[:, 1:], [WIDTH]))
        return torch.cat(features, dim=2).unflatten(1, patches.shape[2:]).permute(0, 3, 1, 2)

    def _get_parameters(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]

    def _apply_block(self, tokens: Tensor, prefix: str) -> Tensor:
        """Apply one transformer block. The residual stream `tokens` stays in float32."""

        def apply_linear(name: str, inputs: Tensor) -> Tensor:
            return functional.linear(inputs, *self._get_parameters(f"{prefix}.{name}"))

        def apply_norm(name: str, inputs: Tensor) -> Tensor:
            return functional.layer_norm(
                inputs.to(self._dtype), [WIDTH], *self._get_parameters(f"{prefix}.{name}"), 1e-6
            )

        normalised = apply_norm("norm1", tokens)
        query, key, value = (
            apply_linear(f"attention.attention.{name}", normalised).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        attended = apply_linear("attention.output.dense", attended)
        tokens = tokens + self._weights[f"{prefix}.layer_scale1.lambda1"] * attended
        hidden = functional.gelu(apply_linear("mlp.fc1", apply_norm("norm2", tokens)))
        return tokens + self._weights[f"{prefix}.layer_scale2.lambda1"] * apply_linear("mlp.fc2", hidden)


def load_backbone(device: torch.device) -> Backbone:
    return _BACKBONES.get_or_compute(
        device, lambda: Backbone(safetensors.torch.load_file(get_model_path(BACKBONE)), device)
    )
