"""What makes the decoder a language model, whatever its scheme."""

import math

import pytest
import torch
from torch.nn import functional

from normstack.model.positions import Positions
from normstack.parallel.layers import IGNORED_TARGET
from tests.model.equations import rope
from tests.model.helpers import (
    DEVICE,
    SCHEMES,
    VOCAB_SIZE,
    assert_near,
    by_name,
    fresh_model,
    joined,
    logits_of,
    loss_and_gradients,
    moved_model,
    random_tokens,
)

END = 1
NORMS = ["rmsnorm", "layernorm", "dyt"]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_token_ignores_its_batch_padding_and_later_tokens(scheme, norm):
    decoder, tokens = moved_model(scheme, {"norm": norm}), random_tokens(batch=3)
    alone = logits_of(decoder, tokens[1:2, :4])
    assert_near(logits_of(decoder, tokens)[1:2, :4], alone, 1e-12, "in a batch of longer sequences")
    padded = functional.pad(tokens[1:2, :4], (0, 5, 0, 1))
    assert_near(logits_of(decoder, padded)[:1, :4], alone, 1e-12, "padded")


def test_padding_adds_no_loss_and_no_gradient():
    loss, gradients = loss_and_gradients(moved_model("pre"))
    decoder, border = moved_model("pre"), (0, 3, 0, 1)
    targets = functional.pad(random_tokens(seed=1), border, value=IGNORED_TARGET)
    padded_loss = decoder(tokens=functional.pad(random_tokens(), border), targets=targets)
    padded_loss.backward()
    assert_near(padded_loss, loss, 1e-12)
    assert_near(joined(by_name(decoder, lambda weight: weight.grad)), joined(gradients), 1e-12)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_all_zero_streams_give_uniform_guesses_and_finite_gradients(scheme, norm):
    decoder = fresh_model(scheme, {"norm": norm}).to(DEVICE)
    decoder.vocabularies[0].weight.data.zero_()
    loss, gradients = loss_and_gradients(decoder)
    assert loss.item() == pytest.approx(random_tokens().numel() * math.log(VOCAB_SIZE))
    assert joined(gradients).isfinite().all()


@pytest.mark.parametrize("tied", [False, True])
def test_padded_vocabulary_rows_take_no_part(tied):
    settings = {"tie_embeddings": tied}
    decoder = moved_model("pre", settings)
    for vocabulary in decoder.vocabularies:
        assert len(vocabulary.weight) > VOCAB_SIZE
        vocabulary.weight.data[VOCAB_SIZE:] = 1e3
    assert loss_and_gradients(decoder)[0] == loss_and_gradients(moved_model("pre", settings))[0]
    assert not any(vocabulary.weight.grad[VOCAB_SIZE:].any() for vocabulary in decoder.vocabularies)
    assert not decoder(tokens=random_tokens()).softmax(-1)[..., VOCAB_SIZE:].any()


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_a_masked_document_reads_as_if_alone(kv_heads):
    masked, unmasked = (moved_model("pre", {"kv_heads": kv_heads}, document_end=end) for end in (END, None))
    tokens = random_tokens(length=9)
    tokens[0, 3] = tokens[1, 0] = tokens[1, 5] = END
    found = logits_of(masked, tokens)
    for row, start, stop in [(0, 0, 4), (0, 4, 9), (1, 0, 1), (1, 1, 6), (1, 6, 9)]:
        assert_near(found[row, start:stop], logits_of(unmasked, tokens[row, None, start:stop])[0], 1e-12)
    assert (found - logits_of(unmasked, tokens))[0, 4:].abs().max() > 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_changing_a_masked_document_leaves_the_next_alone(dtype):
    decoder = moved_model("pre", {"width": 128, "kv_heads": 2}, dtype, document_end=END)
    tokens = random_tokens(length=32)
    tokens[:, 10] = END
    changed = torch.cat([random_tokens(length=10, seed=2), tokens[:, 10:]], 1)
    assert torch.equal(logits_of(decoder, tokens)[:, 11:], logits_of(decoder, changed)[:, 11:])


def test_rope_in_bf16_is_as_accurate_late_as_early():
    blueprint, length = fresh_model("pre", {"width": 128}).blueprint, 4096
    heads = torch.randn(1, length, 1, 32, generator=torch.Generator().manual_seed(0))
    heads = heads.to(DEVICE, torch.bfloat16)
    found = Positions.of(random_tokens(1, length), blueprint, torch.bfloat16).rotate(heads)[0, :, 0]
    expected = rope(heads[0, :, 0].double(), 10_000)
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 2**-8  # one rounding
    assert errors[256:].mean() < 1.1 * errors[:256].mean()


def test_training_can_follow_inference():
    decoder, tokens = moved_model("pre", {"rope_theta": 123}), random_tokens()
    with torch.inference_mode():
        expected = decoder(tokens=tokens, targets=random_tokens(seed=1))
    assert_near(loss_and_gradients(decoder)[0], expected, 1e-12)


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_recomputation_gives_the_same_gradients(scheme, recompute):
    decoder, calls = moved_model(scheme, {"layers": 2}, recompute=recompute), []
    decoder.blocks[0].register_forward_pre_hook(lambda *_: calls.append(None))
    loss, gradients = loss_and_gradients(decoder)
    expected_loss, expected = loss_and_gradients(moved_model(scheme, {"layers": 2}))
    assert len(calls) == 2
    assert loss == expected_loss
    for name in expected:
        assert_near(gradients[name], expected[name], 1e-13, name)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_streams_stay_fp32_beside_bf16_branches(scheme, norm):
    decoder, streams, branches = moved_model(scheme, {"norm": norm}, torch.bfloat16), [], []
    for block in decoder.blocks:
        block.register_forward_hook(lambda _block, _inputs, outputs: streams.extend(outputs))
        for sublayer in (block.attention, block.ffn):
            sublayer.register_forward_hook(lambda _sublayer, _inputs, output: branches.append(output))
    assert loss_and_gradients(decoder)[0].dtype == torch.float32
    assert {branch.dtype for branch in branches} == {torch.bfloat16}
    assert {stream.dtype for stream in streams} == {torch.float32}
    assert not any(torch.equal(stream, stream.bfloat16().float()) for stream in streams)
