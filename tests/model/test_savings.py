"""The memory-saving loss and projection give the plain results, and keep no more than they should."""

import pytest
import torch
from torch.nn import functional

from normstack.model import loss
from normstack.model.ffn import ACTIVATIONS
from normstack.parallel.layers import CHUNK_ELEMENTS, IGNORED_TARGET, TensorGroup
from normstack.parallel.projection import project


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("chunk", [1, 40, 10**6])
def test_the_chunked_loss_is_cross_entropy(monkeypatch, chunk):
    monkeypatch.setitem(CHUNK_ELEMENTS, "cpu", chunk)
    logits = (50 * random(7, 13)).index_fill(1, torch.tensor([12]), -torch.inf).requires_grad_()
    targets = torch.tensor([0, 3, IGNORED_TARGET, 11, 5, 5, IGNORED_TARGET])
    expected = functional.cross_entropy(logits, targets, ignore_index=IGNORED_TARGET, reduction="sum")
    found = loss.summed_loss(logits * 1, targets, TensorGroup())
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * value, logits) for value in (found, expected)))


def test_a_confident_token_keeps_its_small_gradient_in_bf16():
    logits = torch.tensor([[8.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    loss.summed_loss(logits * 1, torch.tensor([0]), TensorGroup()).backward()
    assert logits.grad[0].tolist() == pytest.approx([-3.3535e-4, 3.3535e-4], rel=2**-8)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS.values()])
def test_a_projection_keeps_only_its_input_and_can_add_to_a_sink(activation):
    x = random(5, 12 if activation is ACTIVATIONS["swiglu"] else 6).float().requires_grad_()
    weight, upstream, sink = random(4, 6).float().requires_grad_(), random(5, 4).float(), torch.ones(4, 6)
    plain = functional.linear(activation.forward(x) if activation else x, weight)
    x_grad, weight_grad = torch.autograd.grad(plain, (x, weight), upstream)
    result = project(x, weight, activation, sink)
    assert [kept.data_ptr() for kept in result.grad_fn.saved_tensors] == [x.data_ptr()]
    result.backward(upstream)
    torch.testing.assert_close((result, x.grad, sink - 1), (plain, x_grad, weight_grad))
    assert weight.grad is None
