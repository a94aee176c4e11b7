import math

import pytest
import torch

from normstack.model.decoder import Decoder
from tests.model.equations import EQUATIONS, Scope, reference_logits
from tests.model.helpers import (
    DEVICE,
    SCHEMES,
    assert_near,
    by_name,
    logits_of,
    loss_and_gradients,
    moved_model,
    random_tokens,
)

VARIANTS = {
    "default": {},
    "layernorm-gqa-gelu": {"norm": "layernorm", "kv_heads": 2, "activation": "gelu", "norm_eps": 1e-3},
    "tied-qk_norm-one_key": {"tie_embeddings": True, "qk_norm": True, "kv_heads": 1, "rope_theta": 50},
    "layernorm-qk_norm-one_block": {"norm": "layernorm", "qk_norm": True, "layers": 1},
    "dyt-qk_norm": {"norm": "dyt", "qk_norm": True, "kv_heads": 2},
}


def assert_follows_equations(decoder):
    weights = {name: value.clone().requires_grad_() for name, value in by_name(decoder).items()}
    expected = reference_logits(weights, decoder.blueprint.model, random_tokens())
    expected_loss = -expected.log_softmax(-1).gather(-1, random_tokens(seed=1)[..., None]).sum()
    # Fails if the model has a weight that the equations lack.
    expected_gradients = torch.autograd.grad(expected_loss, list(weights.values()))

    loss, gradients = loss_and_gradients(decoder)
    assert_near(logits_of(decoder, random_tokens()), expected, 1e-12, "logits")
    assert_near(loss, expected_loss, 1e-12, "loss")
    for name, gradient in zip(weights, expected_gradients, strict=True):
        assert_near(gradients[name], gradient, 1e-10, name)


def test_every_scheme_has_equations():
    assert sorted(EQUATIONS) == SCHEMES


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_outputs_and_gradients_follow_the_equations(scheme, variant):
    assert_follows_equations(moved_model(scheme, VARIANTS[variant]))


@pytest.mark.parametrize(
    ("scheme", "constants"),
    [
        ("deepnorm", {"alpha": 3}),
        ("keel", {"alpha": 1.5, "final_norm": False}),
        ("learned", {"start": 0.5}),
        ("mix_ln", {"post_blocks": 3}),
    ],
)
def test_replaced_constants_reach_the_equations(scheme, constants):
    assert_follows_equations(moved_model(scheme, {"constants": constants}))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stages_use_the_global_depth_and_index(scheme):
    whole, tokens = moved_model(scheme), random_tokens()
    weights, result = by_name(whole), ()
    for blocks in (range(1), range(1, 3), range(3, 4)):
        stage = Decoder(whole.blueprint, blocks).to(DEVICE, torch.float64)
        for name, value in by_name(stage).items():
            value.copy_(weights[name])
        result = stage(*result, tokens=tokens)
    assert_near(result.softmax(-1), whole(tokens=tokens).softmax(-1), 1e-12)


@pytest.mark.parametrize(("scheme", "placement"), [("pre", 0), ("post", 1)])
def test_the_learned_gate_ends_in_pre_norm_and_post_norm(scheme, placement):
    decoder, tokens = moved_model("learned", {"constants": {"start": 0.5}}), random_tokens()
    stored = (2 * placement - 1) * math.pi / 20
    weights = by_name(decoder)
    for index in range(len(decoder.blocks)):
        gates = weights[f"model.layers.{index}.scheme.gates.weight"].fill_(stored)
        assert decoder.blueprint.scheme.placement(gates).tolist() == pytest.approx([placement] * 2, abs=1e-15)
    m = Scope(weights, decoder.blueprint.model)
    expected = EQUATIONS[scheme](m, m["embed_tokens.weight"][tokens])
    expected = m.norm("final", expected) if scheme == "post" else expected
    assert_near(logits_of(decoder, tokens), expected @ weights["lm_head.weight"].T, 1e-12)


def test_hyper_stays_finite_under_extreme_routes():
    decoder = moved_model("hyper", dtype=torch.float32)
    for name, value in by_name(decoder).items():
        if "route_offsets" in name:
            value.mul_(3000)
    loss, gradients = loss_and_gradients(decoder)
    assert loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in gradients.values())
