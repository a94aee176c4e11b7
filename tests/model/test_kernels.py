"""The fused kernels against plain PyTorch."""

import itertools

import pytest
import torch

from normstack.model.blueprint import norm_kernel
from normstack.model.kernels import plain
from normstack.model.kernels.plain import NormSpec
from normstack.parallel.layers import ColumnLinear, TensorGroup
from tests.model.helpers import (
    DEVICE,
    SCHEMES,
    assert_near,
    joined,
    loss_and_gradients,
    moved_model,
    random_tokens,
)

FP32, BF16 = torch.float32, torch.bfloat16
# bf16: one unit in the last place, as the interpreter truncates where a GPU rounds.
LIMITS = {FP32: 2e-6, BF16: 2**-7}
LAYOUTS = {
    "dense": lambda x: x,
    "slice": lambda x: torch.cat([x, x, x], 1)[:, x.shape[1] : 2 * x.shape[1]],
    "gaps": lambda x: torch.stack([x, x], -1)[..., 0],
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "broadcast": lambda x: x[:1].expand(x.shape),
}
both_norms = pytest.mark.parametrize("centre", [False, True], ids=["rmsnorm", "layernorm"])


def check_operation(shape, spec, x=FP32, y=None, second=None, layout="dense", used=(0, 1, 2)):
    """x, y and second are dtypes. `used` are the results that get a gradient."""
    generator = torch.Generator().manual_seed(0)

    def draw(dtype):
        return dtype and LAYOUTS[layout](torch.randn(shape, generator=generator).to(DEVICE, dtype))

    offset = (0.3 * torch.randn(shape[-1], generator=generator)).to(DEVICE, y or x)
    operands, incoming = [draw(x), draw(y), draw(second), offset], [draw(spec.out_dtype), *map(draw, [x, x])]

    def results(add_norm):
        leaves = [None if operand is None else operand.detach().requires_grad_() for operand in operands]
        outputs = add_norm(*leaves, spec)
        live = [index for index in used if outputs[index] is not None]
        torch.autograd.backward([outputs[i] for i in live], [incoming[i].to(outputs[i].dtype) for i in live])
        gradients = [
            None if leaf is None else torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            for leaf in leaves
        ]
        return *outputs, *gradients

    names = ("norm", "sum", "second", "x's gradient", "y's gradient", "second's gradient", "gain's gradient")
    for name, found, expected in zip(names, results(norm_kernel(True)), results(plain.add_norm), strict=True):
        assert (found is None) == (expected is None), name
        if found is not None:
            assert found.dtype == expected.dtype, name
            assert_near(found, expected, LIMITS[found.dtype], name)


@both_norms
@pytest.mark.parametrize(("alpha", "scale"), [(1.0, 1.0), (2.5, 1.0), (1.0, 0.3), (400, 0.3)])
@pytest.mark.parametrize("second", [None, FP32], ids=["one_stream", "two_streams"])
@pytest.mark.parametrize("y", [None, FP32, BF16], ids=str)
def test_every_combination_of_operands(run_fused, y, second, alpha, scale, centre):
    run_fused(check_operation, (5, 48), NormSpec(centre, 1e-5, alpha, scale, y or FP32), FP32, y, second)


@both_norms
@pytest.mark.parametrize("shape", [(1, 3), (1, 64), (33, 63), (70, 257), (9, 2049), (2, 11008), (2, 3, 2, 5)])
def test_odd_shapes(run_fused, shape, centre):
    run_fused(check_operation, shape, NormSpec(centre, 1e-5, 1.5, 0.5, FP32), FP32, FP32, FP32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_streams(run_fused, layout):
    run_fused(check_operation, (6, 20), NormSpec(True, 1e-5, 1.5, 0.5, FP32), FP32, BF16, FP32, layout)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_heads(run_fused, layout, heads, dtype):
    spec = NormSpec(False, 1e-5, 1.0, 1.0, dtype)
    run_fused(check_operation, (7, heads, 12), spec, dtype, None, None, layout, (0,))


@pytest.mark.parametrize("used", [*itertools.combinations(range(3), 1), *itertools.combinations(range(3), 2)])
def test_results_without_a_gradient(run_fused, used):
    spec = NormSpec(True, 1e-5, 1.5, 0.5, FP32)
    run_fused(check_operation, (5, 48), spec, FP32, FP32, FP32, "dense", used)


def add_mismatched(y_shape, gain_shape):
    x, y, offset = (torch.ones(shape, device=DEVICE) for shape in ((4, 8), y_shape, gain_shape))
    norm_kernel(True)(x, y, None, offset, NormSpec(False, 1e-5, 1.0, 1.0, FP32))


@pytest.mark.parametrize(("y_shape", "gain_shape"), [((1, 8), (8,)), ((4, 8), (4,))])
def test_shapes_that_would_read_out_of_bounds_are_refused(run_fused, y_shape, gain_shape):
    with pytest.raises(ValueError, match="a norm"):
        run_fused(add_mismatched, y_shape, gain_shape)


def check_model(scheme, norm, recompute):
    settings = {"norm": norm, "layers": 2, "kv_heads": 2}
    fused = moved_model(scheme, settings, FP32, add_norm=norm_kernel(True), recompute=recompute)
    loss, gradients = loss_and_gradients(fused)
    expected_loss, expected = loss_and_gradients(moved_model(scheme, settings))
    assert_near(loss, expected_loss, 1e-6, "loss")
    assert_near(joined(gradients), joined(expected), 1e-5, "gradients")


@pytest.mark.parametrize(("norm", "recompute"), [("rmsnorm", "none"), ("layernorm", "selective")])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_fused_matches_float64(run_fused, scheme, norm, recompute):
    run_fused(check_model, scheme, norm, recompute)


def check_lean_operation(centre, out_dtype, gives_sum):
    generator = torch.Generator().manual_seed(0)
    x, y, second, *incoming = torch.randn(7, 9, 50, generator=generator).to(DEVICE)
    offset = (0.3 * torch.randn(50, generator=generator)).index_fill(0, torch.tensor([3]), -1)  # a gain of 0
    operands, weight = (
        (x, y.to(BF16), second, offset.to(DEVICE, BF16)),
        torch.eye(50, dtype=BF16, device=DEVICE),
    )
    layer = ColumnLinear(50, {"weight": 50}, TensorGroup())
    layer.weight.data = weight

    def results(add_norm):
        leaves = [operand.detach().requires_grad_() for operand in operands]
        normed, total, updated = add_norm(*leaves, NormSpec(centre, 1e-5, 2.5, 0.5, out_dtype, gives_sum))
        outputs = [normed, layer(normed), updated, total][: 3 + gives_sum]
        loss = sum((output * grad).sum() for output, grad in zip(outputs, incoming, strict=False))
        return *outputs, *torch.autograd.grad(loss, leaves)

    for found, expected in zip(results(norm_kernel(True, lean=True)), results(plain.add_norm), strict=True):
        assert_near(found, expected, LIMITS[BF16])
    assert found[3].item() == pytest.approx(expected[3].item(), rel=0.05)


@both_norms
@pytest.mark.parametrize(("out_dtype", "gives_sum"), [(FP32, False), (BF16, True)], ids=["post", "pre"])
def test_the_lean_norm_rebuilds_its_input_even_through_a_gain_of_zero(
    run_fused, centre, out_dtype, gives_sum
):
    run_fused(check_lean_operation, centre, out_dtype, gives_sum)


def check_changed_stream():
    x, offset = torch.ones(2, 16, device=DEVICE, requires_grad=True), torch.zeros(16, device=DEVICE)
    normed = norm_kernel(True, lean=True)(x, None, None, offset, NormSpec(False, 1e-9, 1.0, 1.0, FP32))[0]
    layer = ColumnLinear(16, {"weight": 1}, TensorGroup())
    layer.weight.data = torch.ones(1, 16, dtype=BF16, device=DEVICE)
    assert layer(normed.mul_(2)).flatten().tolist() == [32, 32]


def test_a_stream_changed_in_place_is_rounded_again(run_fused):
    run_fused(check_changed_stream)


def check_lean_model(scheme):
    settings = {"layers": 2, "kv_heads": 2}

    def gradients(**blueprint):
        return joined(loss_and_gradients(moved_model(scheme, settings, BF16, **blueprint))[1])

    exact = joined(loss_and_gradients(moved_model(scheme, settings, BF16).double())[1])
    usual = gradients(add_norm=norm_kernel(True))
    error = ((usual - exact).norm() / exact.norm()).item()
    assert_near(gradients(add_norm=norm_kernel(True, lean=True)), exact, 2 * error, "gradients")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_lean_norms_stay_within_the_noise_of_bf16(run_fused, scheme):
    run_fused(check_lean_model, scheme)


def kept_bytes(lean):
    """For a token in a block of width 48 and FFN width 128."""

    def total(layers):
        settings = {"layers": layers, "width": 48, "heads": 1, "ffn_width": 128}
        decoder, kept = moved_model("deepnorm", settings, BF16, add_norm=norm_kernel(True, lean)), []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            decoder(tokens=random_tokens(), targets=random_tokens())
        weights = {weight.data_ptr() for weight in decoder.parameters()}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in kept}
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    return (total(3) - total(2)) / random_tokens().numel()


@pytest.mark.skipif(DEVICE == "cuda", reason="attention kernels pad what they keep")
def test_a_lean_block_keeps_only_what_its_products_and_attention_need(run_fused):
    # In bf16: both sublayers' inputs, q, k, v, attention's output, gate and up. In fp32: attention's log-sum.
    needed = 2 * (6 * 48 + 2 * 128) + 4
    assert run_fused(kept_bytes, True) == needed + 2 * 4
    assert run_fused(kept_bytes, False) == needed + 2 * 4 * 48


def check_far_rows():
    # Only the pages that hold the three rows are ever touched.
    stride, width = 2**30 + 16, 16
    x = torch.empty(2 * stride + width, dtype=BF16, device=DEVICE).as_strided((3, width), (stride, 1))
    x.copy_(torch.randn(3, width, generator=torch.Generator().manual_seed(0))).requires_grad_()
    results = []
    for add_norm in (norm_kernel(True), plain.add_norm):
        normed = add_norm(x, None, None, x.new_zeros(width), NormSpec(False, 1e-5, 1.0, 1.0, BF16))[0]
        results.append((normed, *torch.autograd.grad(normed.sum(), x)))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, LIMITS[BF16])


def test_rows_beyond_two_to_the_31_elements(run_fused):
    run_fused(check_far_rows)
