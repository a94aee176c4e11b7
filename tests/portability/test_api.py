"""The names that `import normstack` offers."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import normstack
from tests import commands
from tests.portability.helpers import examples, random_tokens


def test_importing_is_light_and_using_starts_no_process_group(save, tiny_config):
    script = f"""
import sys, normstack
assert not {{"torch", "pydantic", "numpy"}} & set(sys.modules)
import normstack.launch.cli
assert not {{"torch", "transformers"}} & set(sys.modules)
from normstack import *
import torch
for model in build_model({str(tiny_config)!r}), load_run({str(save())!r}).model:
    model(torch.tensor([[1, 2]]), torch.tensor([[2, 3]])).backward()
assert not torch.distributed.is_initialized()
assert not {{"deepspeed", "megatron", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_built_model_starts_as_its_run_does(tiny_config, tmp_path):
    settings = ["run.seed=3", "model.scheme=keel", "optim.lr=1e-30", "train.steps=1"]
    commands.run("train", tiny_config, f"run.dir={tmp_path}", *settings)
    built, run = normstack.build_model(tiny_config, *settings), normstack.load_run(tmp_path)
    assert run.step == 1 and built.vocab_size == run.tokenizer.vocab_size
    torch.testing.assert_close(built.named_tensors(), run.model.named_tensors(), rtol=0, atol=1e-20)


def test_the_loss_is_the_mean_over_real_targets():
    model = normstack.build_model("demo", "model.layers=2", vocab_size=300)
    tokens, targets = random_tokens(), random_tokens().flip(1)
    targets[0, 3:] = -1
    logits = model(tokens)
    assert logits.shape == (2, 12, 300)
    expected = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
    found, weights = model(tokens, targets), list(model.parameters())
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, weights), torch.autograd.grad(expected, weights))


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_the_norms_are_torchs(name):
    x, y, gain = torch.randn(3, 2, 5, 24, generator=torch.Generator().manual_seed(0))
    ours, theirs = getattr(normstack, name)(24, eps=0.01, alpha=2), getattr(torch.nn, name)(24, eps=0.01)
    ours.gain_offset.data, theirs.weight.data = gain[0, 0] - 1, gain[0, 0]
    normed, total = ours.with_sum(x, y)
    torch.testing.assert_close((normed, total, ours(x)), (theirs(2 * x + y), 2 * x + y, theirs(2 * x)))
    assert ours(x.bfloat16()).dtype == torch.bfloat16


def test_the_examples_in_the_docs(save, tmp_path, monkeypatch):
    save("runs/demo")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples("python-api.md", "python"):
        exec(example, names)
    assert names["model"](names["tokens"][:, :-1], names["tokens"][:, 1:]) < names["loss"]
    assert names["logits"].shape == (1, len(names["ids"]), names["run"].tokenizer.vocab_size)
    assert names["normed"].shape == names["x"].shape
