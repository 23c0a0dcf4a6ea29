"""Dense predictions for an image, made in upright windows around the head."""

from collections.abc import Sequence
from functools import cache
from os import environ
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, grid_sample, normalize

from h3dnet.geometry.arrays import ImageArray, smoothstep
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.parts import Part
from h3dnet.io.images import FILL_COLOUR
from h3dnet.predictors.backbone import WIDTH, load_backbone, normalise_pixels
from h3dnet.predictors.decoder import IMAGE_SIZE, DenseDecoder, DenseOutput
from h3dnet.runs.devices import use_reduced_precision
from h3dnet.runs.files import hash_file, to_path
from h3dnet.runs.resources import get_resource_path

PREDICTOR_ENV_VAR = "H3DNET_PREDICTOR"
CHIN_HEIGHT_MM = -90.0
FEATHER = (0.96, 0.8)  # A window's weight rises from 0 to 1 between these distances from its centre, in half widths.


class Window(NamedTuple):
    centre: tuple[float, float, float]  # In the head frame.
    span_mm: float


BUST_WINDOW, FACE_WINDOW = Window((0.0, -15.0, 20.0), 500.0), Window((0.0, 10.0, 45.0), 280.0)


class DenseSamples(NamedTuple):
    """The fields of `DenseOutput` at pixels of an image. `normals` have the axes of the image's camera."""

    logits: Float[Tensor, "part n"]
    canonical: Float[Tensor, "3 n"]
    normals: Float[Tensor, "3 n"]
    sigmas: Float[Tensor, "2 n"]


class Prediction(NamedTuple):
    output: DenseOutput
    descriptors: Float[Tensor, "patch feature"]  # The backbone's last, normalised features of the head's patches.
    window_from_image: Float[Tensor, "3 3"]  # A homography of pixels.
    camera_from_window: Float[Tensor, "3 3"]  # A rotation.

    def to_grid(self, pixels: Float[Tensor, "n 2"]) -> Float[Tensor, "n 2"]:
        """Convert image `pixels` to window coordinates in [-1, 1]."""
        homogeneous = torch.addmm(self.window_from_image[:, 2], pixels, self.window_from_image[:, :2].T)
        return (2 * homogeneous[:, :2] / homogeneous[:, 2:].clamp(min=1e-9) + 1) / IMAGE_SIZE - 1

    def sample_pixels(self, pixels: Float[Tensor, "n 2"]) -> DenseSamples:
        """Interpolate the output. Beyond the window, parts are replicated from its border and sigmas are large."""
        grid = self.to_grid(pixels)
        logits, canonical, normals, sigmas = (
            grid_sample(values, grid[None, None], "bilinear", "border", False)[0, :, 0] for values in self.output
        )
        sigmas = sigmas * (1 + 100 * (grid.abs().amax(dim=1) > 1))
        return DenseSamples(logits, canonical, self.camera_from_window @ normals, sigmas)


def sample_predictions(predictions: Sequence[Prediction], pixels: Float[Tensor, "n 2"]) -> DenseSamples:
    """Blend the `predictions` for one image. Each replaces the earlier ones inside its window."""
    samples = predictions[0].sample_pixels(pixels)
    for prediction in predictions[1:]:
        weights = smoothstep(prediction.to_grid(pixels).abs().amax(dim=1), *FEATHER)
        pairs = zip(samples, prediction.sample_pixels(pixels), strict=True)
        samples = DenseSamples._make(torch.lerp(*pair, weights) for pair in pairs)
    return samples._replace(normals=normalize(samples.normals, dim=0))


def predict_window(image: ImageArray, camera: Cameras, window: Window, device: torch.device) -> Prediction:
    """Predict in the view of a virtual camera that has the position of the head-frame `camera`, and faces `window`."""
    centres, target = camera.centres.numpy(), np.array(window.centre)
    focal = IMAGE_SIZE * float(np.linalg.norm(centres - target)) / window.span_mm
    virtual = Cameras.from_look_at(centres, target, focal, IMAGE_SIZE)
    rotation = camera.rotations[0] @ virtual.rotations[0].T
    image_from_window = camera.intrinsics[0] @ rotation @ virtual.intrinsics[0].inverse()
    pixels = _warp_image(image, image_from_window, float(camera.focals) / focal)
    return Prediction(*run_predictor(pixels, device), image_from_window.inverse().float(), rotation.float())


def _warp_image(image: ImageArray, image_from_window: Tensor, scale: float) -> ImageArray:
    """Resample `image`, supersampled twice to prevent aliasing. `scale` is the image pixels per window pixel."""
    factor = max(round(scale / 2), 1)
    # Pillow's pixel centres are at half-integer coordinates.
    to_source = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, factor]])
    matrix = to_source @ image_from_window.numpy() @ np.array([[0.5, 0, -0.5], [0, 0.5, -0.5], [0, 0, 1]])
    size, coefficients = (2 * IMAGE_SIZE, 2 * IMAGE_SIZE), (matrix / matrix[2, 2]).ravel()[:8].tolist()
    source, method = Image.fromarray(image).reduce(factor), Image.Transform.PERSPECTIVE
    return np.array(
        source.transform(size, method, coefficients, Image.Resampling.BILINEAR, fillcolor=FILL_COLOUR).reduce(2)
    )


@torch.no_grad()
def run_predictor(window: ImageArray, device: torch.device) -> tuple[DenseOutput, Tensor]:
    """Return the output and the descriptors, on the CPU, for one `window` of IMAGE_SIZE x IMAGE_SIZE pixels."""
    pixels = normalise_pixels(torch.from_numpy(window)[None].to(device))
    features = load_backbone(device).extract_features(pixels)
    with use_reduced_precision(device):
        output = _load_decoder(environ.get(PREDICTOR_ENV_VAR), device)(features, pixels)
    probabilities = adaptive_avg_pool2d(output.logits.softmax(dim=1), features.shape[2])[0]
    is_head = adaptive_avg_pool2d(output.canonical, features.shape[2])[0, 1] > CHIN_HEIGHT_MM
    is_head &= probabilities[Part.BACKGROUND] + probabilities[Part.CLOTHING] < 0.1
    descriptors = normalize(features[0, -WIDTH:, is_head].T.float(), dim=1)
    return DenseOutput._make(values.cpu() for values in output), descriptors.cpu()


def hash_custom_predictor() -> dict[str, str]:
    """Return the entry that PREDICTOR_ENV_VAR adds to a run's inputs, so that other weights make another run."""
    path = environ.get(PREDICTOR_ENV_VAR)
    return {"predictor": hash_file(to_path(path, PREDICTOR_ENV_VAR))} if path else {}


@cache
def _load_decoder(path: str | None, device: torch.device) -> DenseDecoder:
    file = to_path(path, PREDICTOR_ENV_VAR) if path else get_resource_path("priors") / "predictor.safetensors"
    return DenseDecoder.from_file(file).to(device).to(memory_format=torch.channels_last)
