import pytest
import torch
from torch.testing import assert_close

from h3dnet.fitting.lighting import fit_lighting


@pytest.mark.parametrize("shape", [(900,), (3, 300)], ids=["uniform albedo", "albedo per point"])
def test_lighting_is_recovered_despite_outliers(shape):
    basis, expected = torch.randn(4, *shape), torch.randn(2, 4)
    values = torch.tensordot(expected, basis, dims=1) + (len(shape) > 1) * torch.randn(
        2, *[1] * (len(shape) - 1), shape[-1]
    )
    values += 0.01 * torch.randn_like(values) + 3 * (torch.rand(shape) < 0.05)
    assert_close(fit_lighting(basis, values, torch.ones(shape))[0], expected, atol=0.005, rtol=0)
