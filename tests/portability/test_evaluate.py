"""`normstack eval`, and what opening a run refuses."""

import json
import math
import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from normstack.analysis.evaluation import summed_losses
from normstack.analysis.evaluation_data import open_passages
from normstack.analysis.saved_run import open_run
from normstack.configs.errors import InputError
from normstack.data_pipeline.manifest import Manifest
from normstack.model.schemes import scheme_names
from tests import commands
from tests.portability.helpers import PLUGIN, SEQ_LEN, example_commands, model_of, random_tokens


@pytest.mark.parametrize("mask_documents", [False, True])
def test_each_held_out_token_is_scored_once(save, tiny_corpus, mask_documents):
    run, split = save(mask_documents=mask_documents), Manifest.read(tiny_corpus).splits["validation"]
    tokens = torch.from_numpy(np.fromfile(tiny_corpus / "validation.bin", np.uint16).astype(np.int64))
    assert len(tokens) % SEQ_LEN, "the last sequence should be a short one"
    model = model_of(run)
    assert (model.decoder.blueprint.document_end is not None) == mask_documents
    nats = sum(
        functional.cross_entropy(model(inputs[None])[0], targets, reduction="sum").item()
        for inputs, targets in zip(tokens.roll(1).split(SEQ_LEN), tokens.split(SEQ_LEN), strict=True)
    )
    found = json.loads(commands.run("eval", run, "--json", "--batch", 5))
    assert (found["tokens"], found["step"]) == (split.tokens, 7)
    assert found["loss"] == pytest.approx(nats / split.tokens, rel=1e-6)
    assert found["perplexity"] == pytest.approx(math.exp(nats / split.tokens), rel=1e-5)
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / split.bytes, rel=1e-6)


def test_a_limit_spreads_its_sequences_over_the_split(save):
    (passage,) = open_passages(open_run(save()), [], "train", SEQ_LEN, 4 * SEQ_LEN)
    assert passage.tokens == 4 * SEQ_LEN
    assert np.diff([*passage.starts, passage.stream.tokens]) == pytest.approx(
        passage.stream.tokens / 4, abs=2 * SEQ_LEN
    )


@pytest.mark.parametrize("scheme", scheme_names())
def test_a_dropped_block_leaves_the_others_as_they_are(save, scheme):
    model, batch = model_of(save(scheme=scheme)), random_tokens()
    blocks, calls = model.decoder.blocks, []
    hooks = [block.register_forward_hook(lambda *_: calls.append(1)) for block in blocks]
    whole, *dropped = summed_losses(model.decoder, batch.numpy(), True) / batch[:, 1:].numel()
    assert len(calls) == 4 + 3 + 2 + 1
    for hook in hooks:
        hook.remove()
    assert whole == pytest.approx(model(batch[:, :-1], batch[:, 1:]).item(), rel=1e-6)
    for block, found in zip(blocks, dropped, strict=True):
        with block.register_forward_hook(lambda _block, inputs, _output: inputs[1:]):
            assert found == pytest.approx(model(batch[:, :-1], batch[:, 1:]).item(), rel=1e-6)
    assert len({whole, *dropped}) == 5


def test_the_commands_in_the_docs(save, tmp_path, tiny_corpus):
    save("runs/demo", step=200)
    run = save("runs/demo", step=300)
    shutil.copytree(tiny_corpus, tmp_path / "data" / "test")
    for arguments in example_commands("evaluate.md"):
        output = commands.run(*arguments, before=partial(os.chdir, tmp_path))
        expected = (
            "def " if arguments[0] == "generate" else "step 200" if "200" in arguments[1] else "step 300"
        )
        assert expected in output
    drop = json.loads((run / "block_drop.json").read_text())
    assert list(drop) == ["format", "step", "loss", "dropped"]
    assert (drop["format"], drop["step"], len(drop["dropped"])) == (1, 300, 4)
    assert drop["loss"] == pytest.approx(json.loads(commands.run("eval", run, "--json"))["loss"])


def test_a_bare_pair_has_a_loss_but_no_bits_per_byte(save, tmp_path, tiny_corpus):
    for suffix in ("bin", "idx"):
        shutil.copy(tiny_corpus / f"validation.{suffix}", tmp_path / f"pair.{suffix}")
    run, pair = save(), tmp_path / "pair"
    assert "--split train" in commands.run("eval", run, "--data", pair, status=2)
    found = json.loads(commands.run("eval", run, "--data", pair, "--split", "train", "--json"))
    assert found["loss"] == json.loads(commands.run("eval", run, "--json"))["loss"]
    assert found["bits_per_byte"] is None


def test_another_tokenizer_is_refused(save, request):
    run, other = save(), request.config.rootpath / "tests" / "data" / "format_v1"
    with pytest.raises(InputError, match="another tokenizer"):
        open_passages(open_run(run), [str(other)], "train", SEQ_LEN, 0)
    shutil.copy(other / "tokenizer.model", run)
    with pytest.raises(InputError, match="not the one"):
        open_run(run).tokenizer()


@pytest.mark.parametrize("name", ["rank-0.safetensors", "index.json", "manifest.json"])
def test_a_damaged_checkpoint_is_never_used(save, name):
    save(step=1)
    file = save(step=2) / "checkpoints" / "step-2" / name
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match=r"step-2 is damaged.*such as .*step-1"):
        open_run(file.parents[2])


def test_what_is_not_a_run_is_refused(tmp_path):
    assert "does not exist" in commands.run("eval", tmp_path / "absent", status=2)
    assert "holds no checkpoint" in commands.run("generate", tmp_path, status=2)


def test_a_runs_plugin_is_executed_only_on_request(save, plugin, tmp_path):
    file, trace = plugin(PLUGIN), tmp_path / "executed"
    run = save(scheme="twice", plugins=[file])
    built_in = save("built-in", plugins=[file])
    plugin(f"{PLUGIN}\nopen({str(trace)!r}, 'w').close()")
    for command in (["eval"], ["generate"], ["export", "--out", tmp_path / "out"]):
        output = commands.run(*command, run, status=2)
        assert file in output and "--plugin" in output
    commands.run("eval", built_in)
    assert not trace.exists()
    assert "loss" in commands.run("eval", run, "--plugin", file)
    assert trace.exists()
