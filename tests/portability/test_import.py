"""Hugging Face Llama weights, against transformers' own model and a plain loop."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from normstack.analysis.hugging_face.importing import import_llama
from normstack.configs.errors import InputError
from normstack.configs.loader import load_config
from normstack.data_pipeline.corpus import open_corpus
from normstack.data_pipeline.samples import Samples
from normstack.data_pipeline.tokenizer import load_tokenizer
from tests import commands
from tests.portability.helpers import example_commands, export, model_of, random_tokens

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "rope_theta": 50.0, "rms_norm_eps": 1e-3, "max_position_embeddings": 16}
STEPS, BATCH = 10, 4


@pytest.fixture
def llama(tmp_path, tiny_corpus):
    """Saves a random Llama in `source`, and returns it in fp32."""

    def make(family="llama", dtype=torch.float32, shard="1GB", **settings):
        tokenizer, generator = load_tokenizer(tiny_corpus), torch.Generator().manual_seed(0)
        config = AutoConfig.for_model(family, **SIZES | {"vocab_size": tokenizer.vocab_size} | settings)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        for weight in model.parameters():
            weight.data.copy_(0.3 * torch.randn(weight.shape, generator=generator) + (weight.dim() == 1))
        model.save_pretrained(tmp_path / "source", max_shard_size=shard)
        tokenizer.save(tmp_path / "source")
        return AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32)

    return make


@pytest.fixture
def convert(tmp_path):
    def run(source=tmp_path / "source"):
        (out := tmp_path / "imported").mkdir()
        import_llama(str(source), None, out, out)
        return out

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "dtype": torch.bfloat16, "shard": "4KB"},
        {"family": "mistral", "sliding_window": None, "dtype": torch.float16},
    ],
)
def test_logits_are_transformers(llama, convert, settings, monkeypatch):
    monkeypatch.setattr("normstack.analysis.hugging_face.importing.FILE_BYTES", 4000)
    expected = llama(**settings)(random_tokens()).logits
    assert (model_of(convert())(random_tokens()) - expected).abs().max() < 1e-4


def test_an_export_comes_back_with_its_tokenizer(save, convert):
    run = save(scheme="pre")
    imported = convert(export(run))
    assert load_tokenizer(imported).record == load_tokenizer(run).record
    assert (model_of(imported)(random_tokens()) - model_of(run)(random_tokens())).abs().max() < 1e-4


@pytest.mark.parametrize(
    "layout",
    [
        "launch.procs=1",
        "launch.procs=2 parallel.zero=3",
        "launch.procs=4 parallel.tensor=2 parallel.pipeline=2",
    ],
)
def test_ten_steps_track_a_plain_loop(llama, convert, tmp_path, tiny_corpus, layout):
    model, start, run = llama(tie_word_embeddings=True), convert() / "continue.yaml", tmp_path / "run"
    settings = f"train.steps={STEPS} train.global_batch={BATCH} train.micro_batch=2 train.precision=fp32 "
    settings += f"optim.lr=3e-3 optim.eps=1e-6 optim.warmup_steps=0 optim.schedule=constant {layout}"
    commands.run("train", start, f"data.sources={tiny_corpus}", f"run.dir={run}", *settings.split())

    config = load_config(str(run / "config.yaml"))
    samples, optim = Samples(open_corpus(config.data), 16, 0, "train"), config.optim
    groups = [
        {"params": [weight for weight in model.parameters() if weight.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, optim.weight_decay), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps)
    for step, line in zip(range(STEPS), commands.lines(run / "metrics.jsonl"), strict=True):
        batch = torch.from_numpy(samples.read(step * BATCH, BATCH))
        loss = functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        optimizer.step()
        optimizer.zero_grad()
    # And one process opens what this layout saved.
    assert (model_of(run)(random_tokens()) - model(random_tokens()).logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"head_dim": 8}, "head_dim"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "RoPE scaling.*linear"),
        (
            {"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "RoPE scaling.*dynamic",
        ),
        ({"model_type": "mistral"}, "sliding_window"),
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"vocab_size": 384}, "vocab_size is 384"),
        ({"num_hidden_layers": 1}, r"no place for model\.layers\.1"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2"),
        ({"intermediate_size": 32}, "gate_proj"),
        ({"num_key_value_heads": 3}, "kv_heads"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(llama, convert, tmp_path, settings, named):
    llama()
    config = tmp_path / "source" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(InputError, match=named):
        convert()


@pytest.mark.parametrize("fault", ["pickle", "Cannot read", "not finite"])
def test_bad_weights_are_refused(llama, convert, tmp_path, fault):
    llama()
    file = tmp_path / "source" / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    file.unlink()
    if fault == "pickle":
        torch.save(weights, file.with_name("pytorch_model.bin"))
    elif fault == "Cannot read":
        file.write_bytes(b"cut short")
    else:
        save_file(weights | {"model.norm.weight": torch.full((16,), torch.nan)}, file)
    with pytest.raises(InputError, match=fault):
        convert()


def test_the_import_in_the_docs_and_what_training_refuses(llama, tmp_path, tiny_corpus, request):
    llama()
    (tmp_path / "HuggingFaceTB").mkdir()  # a folder takes precedence over the Hub
    (tmp_path / "source").rename(tmp_path / "HuggingFaceTB" / "SmolLM2-135M")
    shutil.copy(tiny_corpus.parent / "text.jsonl", tmp_path / "corpus.jsonl")
    run = partial(commands.run, before=partial(os.chdir, tmp_path))
    importing, preparing, training = (
        line for line in example_commands("hugging-face.md") if line[0] != "export"
    )
    assert len(run(*importing).splitlines()) == 3, "a library has spoken"
    run(*preparing, "--workers", 1)
    training += ["train.global_batch=2", "launch.procs=1"]
    other = request.config.rootpath / "tests" / "data" / "format_v1"
    assert "another tokenizer" in run(*training, f"data.sources={other}", status=2)
    assert "model.layers 2 -> 3" in run(*training, "model.layers=3", status=2)
    assert "imported model" in run(*training, "run.dir=models/smollm2", status=2)
    assert "Starting from the weights" in run(*training, "train.steps=1", "optim.name=muon")
    assert "Resuming" in run(*training, "train.steps=2", "optim.name=muon")
