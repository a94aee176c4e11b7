"""Recorded stages, overlapped reduction and FP8, in the trainer."""

import gc
import math
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from normstack.configs.loader import load_config
from normstack.model.schemes import scheme_names
from tests.commands import ON_GPU, lines, on_ranks, run
from tests.fake_graphs import Graph, fake_graphs
from tests.parallel.test_engine import batch, create, state

LAYOUTS = [
    "model.scheme=deepnorm",
    "parallel.pipeline=2 model.scheme=siamese model.tie_embeddings=true train.precision=bf16",
    "parallel.pipeline=4 model.scheme=residual",
    "parallel.pipeline=2 parallel.interleave=3 model.tie_embeddings=true",
    "parallel.pipeline=2 parallel.tensor=2 parallel.sequence=true model.scheme=hybrid",
    "parallel.tensor=2 train.recompute=full optim.name=muon",
    "parallel.pipeline=2 train.recompute=selective data.mask_documents=true",
    "parallel.pipeline=2 train.precision=fp8",
]
IN_FP8 = [
    "model.scheme=keel model.activation=gelu train.recompute=selective",
    "parallel.tensor=2 parallel.sequence=true parallel.pipeline=2 model.scheme=sub_ln",
    "parallel.zero=3 model.scheme=pre",
]
# Real graphs differ from scheme to scheme in what CUDA agrees to record.
LAYOUTS += [f"model.scheme={name} train.precision=bf16" for name in scheme_names() if ON_GPU]


def verified(world, settings):
    from normstack.analysis.verify import compare, shrink

    config = shrink(load_config("demo", settings.split()), world.size)
    config.train.micro_batch = 1  # more micro-batches than are in flight, so that recordings are used again
    return {name: found for name, found in compare(config, world).items() if not found.matches}


def reductions_under_way(world, settings):
    """The share of the buckets that each step has begun when its backward ends, and the state after them."""
    trainer = create(world, f"model.layers=4 train.global_batch=12 train.micro_batch=1 {settings}")
    buckets, begun = trainer.engine._reduction._buckets, []
    for _ in range(2):
        trainer.accumulate(batch(trainer))
        begun.append(sum(bucket.work is not None for bucket in buckets) / len(buckets))
        trainer.evaluate(batch(trainer))
        trainer.update(1e-3)
    return begun, state(trainer).cpu()


def first_bucket_begins_early(world):
    trainer = create(world, "model.layers=4 train.fast_path=true")
    buckets, begun = trainer.engine._reduction._buckets, []

    def watch(_block, _inputs, streams):
        streams[0].register_hook(lambda _: begun.append(sum(b.work is not None for b in buckets)))

    with trainer.without_graph(), trainer.blocks[0].register_forward_hook(watch):
        trainer.accumulate(batch(trainer))
        with pytest.raises(RuntimeError, match="already being reduced"):
            trainer.accumulate(batch(trainer))
    trainer.engine.discard_gradients()
    return begun[0]


def trouble_is_placed(world):
    from normstack.training.probe import first_non_finite

    trainer = create(world, "train.fast_path=true")
    trainer.accumulate(batch(trainer))
    trainer.update(1e-3)
    poison = trainer.blocks[1].ffn.register_forward_hook(lambda _module, _inputs, output: output * math.nan)
    with trainer.without_graph(), poison:
        place = first_non_finite(trainer, batch(trainer))
    trainer.accumulate(batch(trainer))
    return place, trainer.update(1e-3)


def nodes_that_outlive_a_step(world, settings):
    """On a GPU, such a node would keep the default stream and so break every later recording."""
    trainer = create(world, f"train.fast_path=true {settings}")

    def notes():
        return [
            torch.autograd.graph.get_gradient_edge(m.weight).node.metadata for m in trainer.engine.modules
        ]

    with trainer.without_graph():
        trainer.accumulate(batch(trainer))
    trainer.update(1e-3)
    for note in notes():
        note["seen"] = True
    gc.collect()
    return world.collect(sum("seen" in note for note in notes()))


def measure(world):
    from normstack.parallel import reduction

    found = {settings: verified(world, f"{settings} train.precision=fp8") for settings in IN_FP8}
    found["nodes"] = [nodes_that_outlive_a_step(world, f"parallel.pipeline={size}") for size in (1, 2)]
    with mock.patch.object(reduction, "BUCKET_ELEMENTS", 1500):
        found["plain"] = reductions_under_way(world, "")
        found["overlapped"] = reductions_under_way(world, "train.fast_path=true")
        found["early"] = first_bucket_begins_early(world)
        with fake_graphs():
            found["recorded"] = reductions_under_way(world, "train.fast_path=true")
            found["trouble"] = trouble_is_placed(world)
            for settings in LAYOUTS:
                before = Graph.replays
                found[settings] = verified(world, f"{settings} train.fast_path=true"), Graph.replays - before
    return found


@pytest.fixture(scope="module")
def found():
    return on_ranks(4, measure)


@pytest.mark.parametrize("settings", LAYOUTS)
def test_recorded_stages_match_one_plain_process(found, settings):
    mismatches, replays = found[settings]
    assert mismatches == {}
    assert replays or ON_GPU


@pytest.mark.parametrize("settings", IN_FP8)
def test_fp8_is_near_bf16(found, settings):
    assert found[settings] == {}


@pytest.mark.parametrize("kind", ["overlapped", "recorded"])
def test_backward_begins_every_reduction_and_changes_no_result(found, kind):
    (begun, weights), (begun_plainly, expected) = found[kind], found["plain"]
    assert (begun, begun_plainly) == ([1, 1], [0, 0])
    torch.testing.assert_close(weights, expected)


def test_late_blocks_are_reduced_before_backward_reaches_the_first(found):
    assert found["early"] >= 3


def test_nothing_ties_a_weight_to_the_stream_of_an_earlier_pass(found):
    assert found["nodes"] == [[0] * 4] * 2


def test_trouble_is_placed_without_the_graphs_and_training_goes_on(found):
    place, norm = found["trouble"]
    assert place.startswith("block 1, whose output")
    assert 0 < norm < math.inf


PATCHES = ExitStack()


def record_from_now_on():
    PATCHES.enter_context(fake_graphs())


def test_a_whole_run_follows_the_plain_path(tiny_config, tmp_path):
    """With validation, diagnostics and checkpoints between the replays."""
    settings = ["demo"] if ON_GPU else [tiny_config, "train.steps=12", "train.eval_every=5"]
    curves = []
    for is_fast in (False, True):
        folder = tmp_path / str(is_fast)
        run("train", *settings, f"run.dir={folder}", f"train.fast_path={is_fast}", before=record_from_now_on)
        curves.append([line.get("val_loss", line["loss"]) for line in lines(folder / "metrics.jsonl")])
    assert curves[1] == pytest.approx(curves[0], rel=2e-2 if ON_GPU else 1e-5)
    assert curves[1][-1] < curves[1][0]


@pytest.mark.parametrize("setting", ["data.seq_len=24", "model.ffn_width=40", "model.width=40"])
def test_fp8_refuses_sizes_that_a_gpu_cannot_multiply(setting):
    output = run("train", "demo", "train.precision=fp8", setting, status=2)
    assert f"fp8 needs {setting.partition('=')[0]}" in output
