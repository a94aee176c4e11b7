"""FP8 products against exact ones, and what a GPU would compile."""

from unittest import mock

import pytest
import torch

from normstack.configs.errors import SettingError
from normstack.model.ffn import ACTIVATIONS
from normstack.parallel import fp8
from normstack.parallel.projection import project
from normstack.training import fast_path
from tests.model.helpers import DEVICE, assert_near, joined, moved_model, random_tokens


def both_ways(x, weight, grad, activation=None, products=None):
    x, weight = x.to(DEVICE).requires_grad_(), weight.to(DEVICE).requires_grad_()
    result = project(x, weight, activation, products=products)
    return result, *torch.autograd.grad(result, (x, weight), grad.to(DEVICE))


def test_numbers_that_fp8_holds_are_multiplied_exactly():
    generator = torch.Generator().manual_seed(0)
    # With 7 as the largest, both formats' scales are powers of two.
    operands = [
        torch.randint(-7, 8, shape, generator=generator).float() for shape in ((32, 16), (48, 16), (32, 48))
    ]
    torch.testing.assert_close(
        both_ways(*operands, products=fp8.PRODUCTS), both_ways(*operands), rtol=0, atol=0
    )


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e20])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_of_any_size_keep_their_precision(name, size):
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = (torch.randn(shape, generator=generator) for shape in ((64, 64), (48, 64), (64, 48)))
    operands = x, weight[:, :32] if name == "swiglu" else weight, size * grad, ACTIVATIONS[name]
    # Rounding to e4m3 has an RMS error of 2.7%, and to e5m2 of 5.3%.
    results = zip(both_ways(*operands, fp8.PRODUCTS), both_ways(*operands), (0.05, 0.08, 0.08), strict=True)
    for found, expected, limit in results:
        assert_near(found, expected, limit)


def test_a_gpu_without_fp8_is_refused():
    an_a100 = mock.patch("torch.cuda.get_device_capability", return_value=(8, 0))
    with an_a100, pytest.raises(SettingError, match="fp8 needs an L40"):
        fast_path.multiply_in_fp8([], torch.device("cuda"))


@pytest.mark.parametrize(("scheme", "in_fp8"), [("deepnorm", True), ("siamese", False)])
def test_compiled_parts_have_no_graph_break_and_serve_all_blocks(scheme, in_fp8):
    graphs, compiled = [], {}

    def note(graph, _inputs):
        graphs.append(graph)
        return graph

    def compile_once(function, _device):
        return compiled.setdefault(
            function, torch.compile(function, backend=note, dynamic=False, fullgraph=True)
        )

    def gradients(layers, is_compiled):
        decoder = moved_model(
            scheme, {"layers": layers, "width": 32, "heads": 2, "ffn_width": 48}, torch.float32
        )
        with mock.patch.object(fast_path, "_compiled", compile_once if is_compiled else lambda same, _: same):
            fast_path.fuse(decoder.blocks, torch.device("cpu"))
            if in_fp8:
                fast_path.multiply_in_fp8(decoder.blocks, torch.device("cpu"))
        decoder(tokens=random_tokens(length=8), targets=random_tokens(length=8, seed=1)).backward()
        return joined({name: weight.grad for name, weight in decoder.named_parameters()})

    torch.compiler.reset()
    assert_near(gradients(1, True), gradients(1, False), 1e-6)
    for_one_block = len(graphs)
    gradients(3, True)
    assert len(graphs) == for_one_block > 0
