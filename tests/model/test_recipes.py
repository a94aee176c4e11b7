"""Constants and initial weights."""

import math

import pytest
import torch

from normstack.configs.errors import SettingError
from normstack.configs.schema import ModelConfig
from normstack.model.schemes import create_scheme
from tests.model.helpers import SCHEMES, by_name, fresh_model

DEPTHS = (24, 200, 1000)
WORKED = {
    ("deepnorm", "alpha"): (2.63215, 4.47214, 6.68740),
    ("deepnorm", "beta"): (0.26864, 0.15811, 0.10574),
    ("keel", "alpha"): (48, 400, 2000),
    ("mix_ln", "post_blocks"): (6, 50, 250),
    ("sub_ln", "gamma"): (1.96754, 2.44775, 2.75697),
    ("span", "output_scale"): (0.20412, 0.07071, 0.03162),
    **{
        (scheme, "output_scale"): (0.14434, 0.05, 0.02236)
        for scheme in ("pre", "hybrid", "hybrid_star", "siamese", "hyper", "learned")
    },
}

N, WIDTH, KEYS, INNER = 3, 256, 128, 384
SHAPE = {"layers": N, "width": WIDTH, "heads": 4, "kv_heads": 2, "ffn_width": INNER}
OTHER_SIDE = {"q": WIDTH, "k": KEYS, "v": KEYS, "o": WIDTH, "gate": INNER, "up": INNER, "down": INNER}
HYBRID_STD = 1 / math.sqrt(2.5 * WIDTH)
STD_OF_CUT_NORMAL = 0.98658  # at three deviations


def normal(std=0.02, output=1.0):
    projections = {f"{part}_proj": std * (output if part in ("o", "down") else 1) for part in OTHER_SIDE}
    return projections | {"embed_tokens": std, "lm_head": std}


def xavier(gain=1.0):
    return normal() | {
        f"{part}_proj": math.sqrt(2 / (WIDTH + side)) * (1 if part in ("q", "k") else gain)
        for part, side in OTHER_SIDE.items()
    }


MEGATRON = 1 / math.sqrt(2 * N)
DEVIATIONS = {
    "post": xavier(),
    "pre": normal(output=MEGATRON),
    "deepnorm": xavier((8 * N) ** (-1 / 4)),
    "mix_ln": normal() | {"embed_tokens": math.sqrt(0.4)},
    "hybrid": normal(HYBRID_STD * STD_OF_CUT_NORMAL, MEGATRON),
    "hybrid_star": normal(HYBRID_STD * STD_OF_CUT_NORMAL, MEGATRON),
    "keel": normal(),
    "residual": xavier(),
    "siamese": normal(HYBRID_STD * STD_OF_CUT_NORMAL, MEGATRON),
    "span": normal(output=1 / math.sqrt(N)),
    "sandwich": normal(),
    "olmo2": normal(),
    "ln_scaling": normal(),
    "sub_ln": xavier(math.sqrt(math.log(2 * N))) | {"embed_tokens": 1},
    "hyper": normal(output=MEGATRON) | {"attention_router": 0.02, "ffn_router": 0.02},
    "learned": xavier() | {part: xavier(MEGATRON)[part] for part in ("o_proj", "down_proj")},
}


def assert_deviations(decoder, expected):
    for name, value in by_name(decoder).items():
        if value.dim() == 1:
            assert not value.any(), name
        else:
            four_standard_errors = 4 / math.sqrt(2 * value.numel())
            std = value.square().mean().sqrt().item()
            assert std == pytest.approx(expected[name.split(".")[-2]], rel=four_standard_errors), name


@pytest.mark.parametrize(("scheme", "constant"), WORKED)
def test_worked_constants(scheme, constant):
    found = [create_scheme(ModelConfig(scheme=scheme, layers=n)).constants[constant] for n in DEPTHS]
    assert found == pytest.approx(WORKED[scheme, constant], abs=5e-6)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_initial_deviations(scheme):
    assert_deviations(fresh_model(scheme, SHAPE), DEVIATIONS[scheme])


def test_a_replaced_beta_reaches_the_weights():
    assert_deviations(fresh_model("deepnorm", SHAPE | {"constants": {"beta": 0.1}}), xavier(0.1))


def test_a_tied_matrix_starts_as_a_head():
    assert_deviations(fresh_model("mix_ln", SHAPE | {"tie_embeddings": True}), normal())


@pytest.mark.parametrize("scheme", ["hybrid", "hybrid_star", "siamese"])
def test_weights_are_cut_at_three_deviations(scheme):
    largest = by_name(fresh_model(scheme, SHAPE))["model.layers.0.mlp.up_proj.weight"].abs().max()
    assert 2.99 < largest / HYBRID_STD <= 3.000001


def test_weights_depend_only_on_seed_and_name():
    first, reseeded = by_name(fresh_model("keel")), by_name(fresh_model("keel", seed=1))
    deeper = by_name(fresh_model("keel", {"layers": 6}))
    matrices = [name for name, value in first.items() if value.dim() == 2]
    assert all(torch.equal(first[name], deeper[name]) for name in matrices)
    assert not any(torch.equal(first[name], reseeded[name]) for name in matrices)
    assert len({first[name][0, 0].item() for name in matrices}) == len(matrices)


@pytest.mark.parametrize("constants", [{"alhpa": 2}, {"alpha": -1}, {"final_norm": 0.5}])
def test_a_wrong_constant_is_refused_by_name(constants):
    with pytest.raises(SettingError, match=f"model.constants.{next(iter(constants))}"):
        create_scheme(ModelConfig(scheme="keel", constants=constants))
