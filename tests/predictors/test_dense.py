"""Tests of the backbone against its reference implementation, and of the built-in predictor on the demo's scan."""

import numpy as np
import pytest
import torch
from PIL import Image

import h3dnet
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.geometry.cameras import make_pixel_grid
from h3dnet.geometry.landmarks import fit_head_frame
from h3dnet.geometry.parts import Part
from h3dnet.geometry.surface import Surface
from h3dnet.predictors import backbone, dense
from h3dnet.predictors.decoder import DecoderSize, DenseDecoder
from h3dnet.predictors.model_files import BACKBONE, get_model_path
from h3dnet.runs.devices import CPU
from h3dnet.synthetic.renderer import render_cues
from tests.shapes import DEMO_DIRECTORY


def test_backbone_matches_transformers():
    from safetensors.torch import load_file
    from transformers import Dinov2Config, Dinov2Model

    reference = Dinov2Model.from_pretrained(
        get_model_path(BACKBONE).parent, config=Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    )
    pixels = torch.randn(1, 3, 56, 84)
    with torch.no_grad():
        layers = reference(pixels, output_hidden_states=True).hidden_states
    expected = torch.cat([torch.layer_norm(layers[layer][0, 1:], [384]) for layer in (6, 9, 12)], dim=1)
    actual = backbone.Backbone(load_file(get_model_path(BACKBONE)), CPU).extract_features(pixels)[0].flatten(1).T
    assert torch.cosine_similarity(actual, expected).min() > 0.995  # The backbone may run in bfloat16.


@pytest.mark.parametrize(("roll_deg", "factor"), [(0, 1), (70, 3)])
def test_prediction_matches_scan_in_any_image_orientation_and_size(demo_scene, roll_deg, factor):
    truth, camera, size = read_ground_truth(DEMO_DIRECTORY), demo_scene.cameras[[1]], 512 * factor
    image = Image.fromarray(demo_scene.images[1]).resize((size, size)).rotate(roll_deg, fillcolor=(128,) * 3)
    cosine, sine = np.cos(np.radians(roll_deg)), np.sin(np.radians(roll_deg))
    roll = torch.tensor([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
    camera = type(camera)(camera.intrinsics, roll @ camera.rotations, camera.centres).scale_intrinsics(factor)
    head_camera = camera.apply_transform(fit_head_frame(truth.landmark_points))
    windows = [
        dense.predict_window(np.array(image), head_camera, window, CPU)
        for window in (dense.BUST_WINDOW, dense.FACE_WINDOW)
    ]

    nose = camera.project_points(torch.from_numpy(truth.landmark_points["nose_tip"][None]))[0][0].float()
    assert (dense.sample_predictions(windows, nose).canonical[:, 0] - torch.tensor([0, 4, 131])).norm() < 12
    samples = dense.sample_predictions(windows, (make_pixel_grid(64, 64) + 0.5) * size / 64 - 0.5)
    normals = render_cues(
        Surface(truth.mesh.vertices, truth.mesh.faces), camera.scale_intrinsics(64 / size), 0, (64, 64)
    )
    expected = torch.from_numpy(normals["normal"]).flatten(0, 1) * torch.tensor([1, -1, -1])
    is_face = (samples.logits.argmax(dim=0) == Part.SKIN) & (samples.canonical[2] > 70) & expected[:, 0].isfinite()
    errors = (samples.normals.T - expected).norm(dim=1)[is_face]
    assert is_face.sum() > 100
    assert errors.median() < np.radians(14)
    assert 0.4 < (errors / samples.sigmas[1, is_face]).mean() < 2.5


def test_environment_variable_selects_decoder_and_rejects_other_files(tmp_path, monkeypatch):
    decoder, window = DenseDecoder(DecoderSize(16, 1)), np.zeros((56, 56, 3), np.uint8)
    decoder.part_head.bias.data[Part.EAR] = 100
    decoder.to_file(tmp_path / "decoder.safetensors", {})
    monkeypatch.setenv(dense.PREDICTOR_ENV_VAR, str(tmp_path / "decoder.safetensors"))
    assert (dense.run_predictor(window, CPU)[0].logits.argmax(dim=1) == Part.EAR).all()
    monkeypatch.setenv(dense.PREDICTOR_ENV_VAR, str(DEMO_DIRECTORY / "cameras.npz"))
    with pytest.raises(h3dnet.InputError, match=r"cameras\.npz"):
        dense.run_predictor(window, CPU)
