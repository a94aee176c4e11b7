"""`normstack verify` passes a sound layout, and catches planted faults."""

import re

import pytest

from tests.commands import ON_GPU, run

plants_a_fault = pytest.mark.skipif(ON_GPU, reason="GPU ranks start afresh, without the planted fault")


def forget_to_sum_gains():
    from normstack.model import norms
    from normstack.parallel.layers import Weighted

    for kind in vars(norms).values():
        if isinstance(kind, type) and issubclass(kind, Weighted) and "offset" in vars(kind):
            kind.offset = lambda self: self.weight


def count_depth_per_stage():
    from normstack.model.decoder import Decoder

    build = Decoder.__init__

    def with_local_depth(self, *arguments):
        build(self, *arguments)
        for block in self.blocks:
            block.scheme = type(block.scheme)(len(self.blocks), block.scheme.width)

    Decoder.__init__ = with_local_depth


def index_blocks_per_stage():
    from normstack.model.decoder import Decoder

    build = Decoder.__init__

    def with_local_index(self, *arguments):
        build(self, *arguments)
        for index, block in enumerate(self.blocks):
            block.index = index

    Decoder.__init__ = with_local_index


def forget_the_tied_copy():
    from normstack.parallel.zero import ZeroEngine

    ZeroEngine._sum_tied_gradient = lambda *_: None


def mismatches(output):
    return dict(re.findall(r"^(\w[\w ]*?)  .*MISMATCH (.*)$", output, re.MULTILINE))


def test_a_sound_layout_passes():
    output = run("verify", "7b", "parallel.pipeline=2", "launch.procs=4")
    assert "tensor 2 x pipeline 2 x data 1" in output
    assert "matches one process" in output


@plants_a_fault
def test_a_missing_gradient_sum_is_caught_and_its_parameter_named():
    settings = ["model.scheme=hybrid", "parallel.tensor=2", "launch.procs=2"]
    found = mismatches(run("verify", "demo", *settings, before=forget_to_sum_gains, status=1))
    assert re.fullmatch(r"model\.layers\.\d\.self_attn\.[qkv]_norm\.gain_offset", found["gradient"])
    assert "replicas" in found


@plants_a_fault
@pytest.mark.parametrize(
    ("fault", "setting"),
    [
        (count_depth_per_stage, "model.scheme=deepnorm"),
        (index_blocks_per_stage, "model.scheme=siamese"),
        (forget_the_tied_copy, "model.tie_embeddings=true"),
    ],
)
def test_a_pipeline_fault_is_caught(fault, setting):
    output = run("verify", "demo", setting, "parallel.pipeline=2", "launch.procs=2", before=fault, status=1)
    assert "gradient" in mismatches(output)


@plants_a_fault
def test_training_refuses_to_save_replicas_that_differ(tiny_config, tmp_path):
    settings = [f"run.dir={tmp_path}", "model.scheme=hybrid", "parallel.tensor=2", "launch.procs=2"]
    output = run("train", tiny_config, *settings, before=forget_to_sum_gains, status=1)
    assert re.search(r"step 4: the copies of model\.layers\.\d\.self_attn\.._norm.* differ", output)
    assert not list(tmp_path.glob("checkpoints/step-*"))
