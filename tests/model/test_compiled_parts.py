"""The parts that the fast path compiles, traced as on a GPU but run by PyTorch's own operations."""

from functools import cache
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from normstack.training import fast_path
from tests.model.helpers import SCHEMES, assert_near, loss_and_gradients, moved_model

COMPILER = CompileCounterWithBackend("aot_eager")


@cache
def traced(function, _device):
    return torch.compile(function, backend=COMPILER, dynamic=False, fullgraph=True)


@pytest.fixture(autouse=True, scope="module")
def tracing():
    torch.compiler.reset()
    with mock.patch.object(fast_path, "_compiled", traced):
        yield


def compiled_model(scheme, settings=None, **options):
    decoder = moved_model(scheme, settings, **options)
    fast_path.fuse(decoder.blocks, torch.device("cpu"))
    return decoder


@pytest.mark.parametrize(
    ("scheme", "recompute"),
    [*((name, "none") for name in SCHEMES), ("hyper", "full"), ("hyper", "selective")],
)
def test_compiled_parts_give_the_plain_gradients(scheme, recompute):
    loss, gradients = loss_and_gradients(compiled_model(scheme, recompute=recompute))
    plain_loss, plain_gradients = loss_and_gradients(moved_model(scheme))
    assert_near(loss, plain_loss, 1e-12)
    for name, expected in plain_gradients.items():
        assert_near(gradients[name], expected, 1e-9, name)


@pytest.mark.parametrize(
    ("scheme", "own_parts"), [("deepnorm", 0), ("siamese", 0), ("learned", 1), ("hyper", 2)]
)
def test_each_part_is_compiled_once_for_all_blocks(scheme, own_parts):
    torch.compiler.reset()
    before = COMPILER.frame_count
    loss_and_gradients(compiled_model(scheme, {"layers": 12}, dtype=torch.float32))
    # RoPE, and the activation's forward and backward.
    assert COMPILER.frame_count - before == 3 + own_parts
