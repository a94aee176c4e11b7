"""Properties of the norms, in plain PyTorch and fused."""

import pytest
import torch

from normstack.model.blueprint import norm_kernel
from normstack.model.kernels.plain import NormSpec
from tests.model.helpers import DEVICE, assert_near

WIDTH = 96
both_norms = pytest.mark.parametrize("centre", [False, True], ids=["rmsnorm", "layernorm"])


def rows(seed=0):
    return torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def normalise(fused, centre, x, y=None, alpha=1.0, eps=1e-12):
    """The norm, the sum, and the gradient of x."""
    x, spec = x.clone().requires_grad_(), NormSpec(centre, eps, alpha, 1.0, x.dtype)
    normed, total, _ = norm_kernel(fused)(x, y, None, x.new_zeros(WIDTH), spec)
    normed.backward(rows(seed=1).to(x.dtype))
    return normed.detach(), total.detach(), x.grad


def check_invariance(fused, centre):
    expected = normalise(fused, centre, rows())[0]
    for factor in (1e-2, 1e6):
        assert_near(normalise(fused, centre, factor * rows())[0], expected, 1e-6, f"times {factor}")
    shifted = normalise(fused, centre, rows() + 3)[0]
    assert torch.allclose(shifted, expected, atol=1e-5) == centre


@both_norms
def test_both_ignore_scale_and_only_layernorm_ignores_shifts(with_each_kernel, centre):
    with_each_kernel(check_invariance, centre)


def check_zeros(fused, centre):
    zeros = torch.zeros_like(rows())
    normed, _, gradient = normalise(fused, centre, zeros, eps=1e-5)
    assert not normed.any()
    assert_near(gradient, normalise(False, centre, zeros.double(), eps=1e-5)[2], 1e-6)


@both_norms
def test_zeros_stay_zero_with_the_right_gradient(with_each_kernel, centre):
    with_each_kernel(check_zeros, centre)


def check_large_mean(fused, centre):
    # fp32 knows this mean to 1e-3 of the deviation. A variance from E[x²] - E[x]² would be all rounding.
    x = rows() + 1e4
    found, expected = normalise(fused, centre, x), normalise(False, centre, x.double())
    for part in (0, 2):
        assert_near(found[part], expected[part], 2e-3 if centre else 1e-6)


@both_norms
def test_a_large_mean_stays_accurate(with_each_kernel, centre):
    with_each_kernel(check_large_mean, centre)


def check_small_branch(fused):
    x, y = rows(), rows(seed=2).bfloat16()
    total = normalise(fused, False, x, y, alpha=2000.0)[1]
    assert_near(total.double() - 2000 * x.double(), y, 2000 * 2**-23)


def test_a_bf16_branch_survives_beside_keels_deepest_skip(with_each_kernel):
    with_each_kernel(check_small_branch)
