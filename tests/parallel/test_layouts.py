"""Every scheme and option, in parallel layouts, against one process."""

import itertools
import random

import pytest

from normstack.configs.errors import SettingError
from normstack.configs.layout import check_parallel
from normstack.configs.loader import load_config
from normstack.configs.schema import ModelConfig
from normstack.model.schemes import scheme_names
from tests.commands import on_ranks

NORMS = ModelConfig.model_json_schema()["properties"]["norm"]["enum"]
OPTIONS = [
    [f"model.scheme={name}" for name in scheme_names()],
    [f"model.norm={norm}" for norm in NORMS],
    [
        "parallel.tensor=1",
        "parallel.tensor=2",
        "parallel.tensor=2 parallel.sequence=true",
        "parallel.pipeline=2",
        "parallel.pipeline=2 parallel.interleave=2",
    ],
    [f"parallel.zero={zero}" for zero in (1, 2, 3, "2 parallel.offload=true", "3 parallel.offload=true")],
    [f"train.recompute={mode}" for mode in ("none", "selective", "full")],
    ["model.tie_embeddings=false", "model.tie_embeddings=true"],
    ["train.precision=fp32", "train.precision=bf16"],
    [
        "data.mask_documents=false",
        "data.mask_documents=true optim.gain_lr_ratio=0.5 optim.embedding_lr_ratio=2",
    ],
    ["model.kv_heads=2", "model.kv_heads=1 model.qk_norm=true model.activation=gelu"],
    ["train.fast_path=false", "train.fast_path=true"],
    ["optim.name=adamw", "optim.name=muon"],
]


def can_meet(pair):
    try:
        config = load_config("demo", " ".join(pair).split())
        config.model.kv_heads = None  # `shrink` fits the heads to the layout
        check_parallel(config)
    except SettingError:
        return False
    return True


def cover_all_pairs():
    """A seeded, greedy sample in which every two options that can meet do."""
    layouts, zeros, optimizers = OPTIONS[2], OPTIONS[3], OPTIONS[-1]
    doubtful = [*itertools.product(layouts, zeros), *itertools.product(zeros, optimizers)]
    refused = {pair for pair in doubtful if not can_meet(pair)}
    columns = itertools.combinations(OPTIONS, 2)
    unmet = {pair for first, second in columns for pair in itertools.product(first, second)} - refused
    generator, cases = random.Random(0), []
    while unmet:
        wanted = min(unmet)
        choices = [[option for option in column if option in wanted] or column for column in OPTIONS]
        drawn = [[generator.choice(column) for column in choices] for _ in range(100)]
        valid = [case for case in drawn if refused.isdisjoint(itertools.combinations(case, 2))]
        best = max(valid, key=lambda case: len(unmet.intersection(itertools.combinations(case, 2))))
        unmet.difference_update(itertools.combinations(best, 2))
        cases.append(" ".join(best))
    return cases


CUBE = "parallel.tensor=2 parallel.pipeline=2"
CASES = {
    8: [
        *(f"model.scheme={name} {CUBE} train.precision=fp32" for name in scheme_names()),
        f"model.scheme=siamese {CUBE} model.tie_embeddings=true train.precision=bf16",
        "parallel.pipeline=2 model.tie_embeddings=true train.precision=bf16",
        "parallel.pipeline=4 model.tie_embeddings=true train.precision=fp32",
        "optim.name=muon train.precision=fp32",
        f"{CUBE} model.tie_embeddings=true train.precision=bf16 train.fast_path=true",
        "parallel.tensor=8 parallel.sequence=true train.precision=fp32",
    ],
    4: [
        f"{CUBE} parallel.interleave=2 parallel.sequence=true model.scheme=residual train.precision=fp32",
        "parallel.tensor=2 optim.name=muon model.kv_heads=1 train.precision=fp32",
        *(
            f"parallel.tensor=2 parallel.sequence=true model.scheme=hybrid {zero} train.precision={kind}"
            for zero, kind in zip(OPTIONS[3], ("bf16", "fp32", "fp32", "bf16", "bf16"), strict=True)
        ),
    ],
    2: cover_all_pairs(),
    3: [
        "parallel.pipeline=3 parallel.interleave=2 model.tie_embeddings=true train.precision=fp32",
        "parallel.tensor=3 parallel.sequence=true train.precision=fp32",
        *(f"parallel.zero={zero} train.precision={kind}" for zero in (1, 2, 3) for kind in ("fp32", "bf16")),
    ],
}


def compare_all(world, cases):
    from normstack.analysis.verify import compare, shrink
    from normstack.parallel import reduction, zero

    if world.size == 3:
        # Real models fill many buckets, and some matrices exceed one.
        zero.BUCKET_ELEMENTS = reduction.BUCKET_ELEMENTS = 1500
    results = {}
    configs = {case: load_config("demo", case.split()) for case in cases}
    # Cases of one layout share its process groups, whose threads would otherwise pile up.
    for case in sorted(
        cases, key=lambda case: (configs[case].parallel.tensor, configs[case].parallel.pipeline)
    ):
        config = configs[case]
        config.model.layers = max(3, config.parallel.pipeline * config.parallel.interleave + 1)
        if config.model.scheme == "mix_ln":
            config.model.constants = {"post_blocks": 2}
        results[case] = compare(shrink(config, world.size), world)
    return results


@pytest.fixture(scope="module")
def results():
    launched = {}

    def of(ranks):
        if ranks not in launched:
            launched[ranks] = {}  # a launch that fails is not repeated for each of its cases
            launched[ranks] = on_ranks(ranks, compare_all, CASES[ranks])
        return launched[ranks]

    return of


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks in CASES for case in CASES[ranks]])
def test_layout_matches_one_process(results, ranks, case):
    differences = results(ranks)[case]
    assert {name: found for name, found in differences.items() if not found.matches} == {}
    assert differences["initial weights"].relative == differences["replicas"].relative == 0
    if "precision=fp32" in case:
        assert all(
            differences[name].relative <= 1e-5 for name in ("loss", "gradient norm", "gradient", "weights")
        )
