from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

import h3dnet
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.evaluation.scores import Evaluator
from h3dnet.fields.mlp import CENTRE, MlpSize, SdfMlp
from h3dnet.fitting.pixel_samples import PixelSamples, trace_pixels
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.methods.method import FitOptions
from h3dnet.preprocess.observations import build_observations
from h3dnet.prior.prior import get_builtin_prior_path
from tests.shapes import DEMO_DIRECTORY, load_coarse_method, make_sphere_sdf


@pytest.fixture(scope="module")
def views(prior, demo_scene):
    return PosedViews.from_observations(build_observations(demo_scene, prior.anchors), torch.device("cpu"), 0.6)


def test_sdf_mlp_initialises_to_sphere():
    sdf = SdfMlp(MlpSize(code=0, width=512, depth=8, frequencies=6)).make_sdf(torch.zeros(0))
    directions = normalize(torch.randn(200, 3), dim=1)
    assert (sdf(torch.tensor(CENTRE) + 60 * directions) < 0).all()
    assert (sdf(torch.tensor(CENTRE) + 300 * directions) > 0).all()


@pytest.mark.parametrize("slope", [1.0, 0.1], ids=["marching", "sampling"])
def test_trace_pixels_returns_first_hit_or_closest_approach(views, slope):
    method, generator = h3dnet.load_method("idr"), torch.Generator().manual_seed(0)
    traced = trace_pixels(
        lambda points: slope * make_sphere_sdf(70)(points), views, method.size, method.tracing, generator
    )
    trace = PixelSamples(*traced, *[None] * 4)
    points = trace.probe.points[: len(trace.shaded)]
    ray_distances = torch.linalg.cross(trace.rays.origins, trace.rays.directions).norm(dim=1)
    unambiguous = (ray_distances - 70).abs() > 2
    near_misses = ~trace.shaded & (ray_distances > 30) & (ray_distances < 150)
    assert trace.shaded[unambiguous].equal((trace.in_mask & (ray_distances < 70))[unambiguous])
    assert (points[trace.shaded].norm(dim=1) - 70).abs().max() < 0.5
    assert ((points * trace.rays.directions).sum(dim=1)[trace.shaded & unambiguous] < 0).all()
    assert (points.norm(dim=1) - ray_distances)[near_misses].abs().max() < 1


def test_idr_converges_from_sphere_toward_head(demo_scene):
    head = h3dnet.reconstruct(demo_scene, h3dnet.load_method("idr", "small"), steps=80, cell_mm=5)
    assert head.mesh.is_watertight
    assert Evaluator(read_ground_truth(DEMO_DIRECTORY)).evaluate_mesh(head.mesh).scores["face_unaligned_mm"] < 12


def test_h3dnet_optimises_latent_before_decoder(views):
    method, prior = h3dnet.load_method("h3dnet", "small"), h3dnet.load_prior(get_builtin_prior_path("h3dnet-small"))
    points, mean_code = 50 * torch.randn(100, 3), torch.zeros(prior.network.size.code)
    mean_distances = prior.network.make_sdf(mean_code)(points)
    for steps, trains_decoder in ((1, False), (2, True)):
        shape = method.reconstruct(views.observations, FitOptions(prior, steps)).shape
        assert not shape.sdf(points).equal(mean_distances)
        assert shape.sdf(points).allclose(prior.network.make_sdf(shape.latents)(points), atol=1e-3) != trains_decoder
    assert prior.network.make_sdf(mean_code)(points).equal(mean_distances)


def test_h3dnet_defaults_to_builtin_prior_of_published_size(views):
    method = h3dnet.load_method("h3dnet")
    method.size.rays = 64
    shape, nose_tip = method.reconstruct(views.observations, FitOptions(steps=1)).shape, torch.tensor([[0.0, 4, 131]])
    assert (shape.network.size.depth, shape.network.size.width) == (8, 512)
    assert shape.sdf(nose_tip).abs() < 4
    assert method.prior_file.stat().st_size < 10e6


@pytest.mark.parametrize(("width", "depth"), [(128, 4), (130, 5), (160, 8)])
def test_expanded_network_preserves_sdf(width, depth):
    small = h3dnet.load_prior(get_builtin_prior_path("h3dnet-small")).network
    points, codes = 80 * torch.randn(4, 99, 3), torch.randn(4, 256)
    expanded = small.expand_network(replace(small.size, width=width, depth=depth))
    assert expanded.distances(points, codes).allclose(small.distances(points, codes), atol=0.02)


@pytest.mark.full
def test_warm_start_preserves_accuracy_and_saves_warp(demo_scene, tmp_path):
    method = h3dnet.load_method("h3dnet_warm", "small")
    method.start, method.distillation.steps, method.distillation.pool_size = load_coarse_method(), 200, 100_000
    h3dnet.reconstruct(demo_scene, method, steps=16, cell_mm=3).save(tmp_path)
    run = h3dnet.load_run(tmp_path)
    assert Evaluator(read_ground_truth(DEMO_DIRECTORY)).compute_face_error(run.mesh) < 0.6
    assert (run.field.shape.network.kind, run.field.warp.network.kind) == ("plain", "warp")
    assert abs(run.sdf(run.mesh.vertices)).mean() < 0.1


def test_excessive_learning_rate_raises_fit_error(demo_scene):
    method = h3dnet.load_method("idr", "small")
    with pytest.raises(h3dnet.FitError):
        h3dnet.reconstruct(demo_scene, replace(method, size=replace(method.size, sdf_rate=1e9)), steps=8, cell_mm=8)


def test_prior_of_wrong_network_kind_raises_input_error(demo_scene, prior):
    with pytest.raises(h3dnet.InputError, match="another method"):
        h3dnet.reconstruct(demo_scene, h3dnet.load_method("h3dnet", "small"), prior=prior)
