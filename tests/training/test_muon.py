import pytest
import torch

from normstack.training.muon import orthogonalise


@pytest.mark.parametrize("shape", [(24, 64), (64, 24), (32, 32)])
def test_the_update_is_that_of_torchs_muon(shape):
    gradients = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    for gradient, found in zip(gradients, orthogonalise(gradients, torch.float32), strict=True):
        weight = torch.zeros(shape, requires_grad=True)
        weight.grad = gradient
        torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()
        assert (found + weight).norm() < 0.05 * weight.norm()  # torch iterates in bf16


def test_the_update_ignores_the_gradients_scale():
    gradient = torch.randn(1, 8, 16, generator=torch.Generator().manual_seed(0))
    found = orthogonalise(torch.cat([gradient, 1e-30 * gradient, 0 * gradient]), torch.float32)
    torch.testing.assert_close(found[1], found[0])
    assert not found[2].any()
