import torch

from h3dnet.fields.baked import BakedMlp
from h3dnet.geometry.landmarks import is_on_face
from tests.shapes import extract_head_mesh, sample_latent


def compute_below_chin_mask(points):
    return (points[:, 1] < -130).float()


def test_baked_mlp_matches_network_outputs(prior):
    network, code, body_code = prior.network, sample_latent(prior, 1), sample_latent(prior, 2)
    vertices = extract_head_mesh(prior, code, cell_mm=5).vertices
    points, baked = (
        torch.tensor(vertices[is_on_face(vertices)]).float(),
        BakedMlp(network, compute_below_chin_mask, 10, 45),
    )
    baked.set_codes(torch.stack([code, body_code]))
    expected = network.make_sdf(code)(points)
    assert (network.compute_layers(points, baked.sample_outputs(points)).distances - expected).abs().mean() < 0.06
    assert (
        network.compute_layers(points, baked.sample_features(points) @ network.compute_readout(code)).distances
        - expected
    ).abs().mean() < 0.12
    chest = torch.tensor([[0.0, -220, 60], [90, -200, 0]])
    errors = [
        baked.sample_outputs(chest) - network.compute_features(chest) @ network.compute_readout(latent)
        for latent in (body_code, code)
    ]
    assert errors[0].abs().max() < 0.8 < errors[1].abs().mean()  # The lattice is coarse there.
    uniform = BakedMlp(network, compute_below_chin_mask, 10, torch.inf)
    uniform.set_codes(torch.stack([code, body_code]))
    assert (
        uniform.sample_outputs(chest) - network.compute_features(chest) @ network.compute_readout(body_code)
    ).abs().max() < 0.3
