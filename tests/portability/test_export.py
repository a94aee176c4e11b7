"""Exports, as transformers and lm-evaluation-harness see them."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from normstack.analysis.hugging_face.export_check import check_model
from normstack.analysis.new_folder import new_folder
from normstack.configs.errors import InputError, RunError
from normstack.data_pipeline.tokenizer import load_tokenizer
from tests import commands
from tests.portability.helpers import (
    PLAIN_LLAMAS,
    PLUGIN,
    SEQ_LEN,
    VARIANTS,
    example_commands,
    examples,
    export,
    model_of,
    random_tokens,
)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def offline(home):
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home), "OMP_NUM_THREADS": "1"}


def test_every_scheme_runs_with_only_torch_and_transformers(save, plugin, tmp_path):
    plugins, tokens = [plugin(PLUGIN)], random_tokens()
    runs = [save(name, **settings) for name, settings in VARIANTS.items()]
    runs.append(save("twice", scheme="twice", plugins=plugins))
    exports = [export(run, plugins=plugins) for run in runs]
    save_file({"tokens": tokens}, tmp_path / "inputs.safetensors")
    script = Path(__file__).with_name("elsewhere.py")
    subprocess.run([sys.executable, "-I", script, tmp_path, *exports], env=offline(tmp_path), check=True)

    results = load_file(tmp_path / "results.safetensors")
    for run, folder in zip(runs, exports, strict=True):
        model, name = model_of(run, plugins=plugins), folder.name
        config, weights = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
        assert (config["model_type"] == "llama") == (run.name in PLAIN_LLAMAS) != any(folder.glob("*.py"))
        assert (config["hidden_size"], config["num_key_value_heads"], config["rope_theta"]) == (16, 2, 50)
        assert load_file(weights)["model.layers.3.self_attn.k_proj.weight"].dtype == torch.float32
        assert (results[f"{name}/logits"] - model(tokens)).abs().max() < 1e-4, name
        cached = results[f"{name}/True"]
        assert torch.equal(cached, results[f"{name}/False"]), name
        unpadded = torch.tensor([load_tokenizer(run).encode("ab") + cached[0, -5:].tolist()])
        assert torch.equal(model(unpadded)[0, -6:-1].argmax(-1), cached[0, -5:]), name


@pytest.mark.parametrize("scheme", ["pre", "siamese"])
def test_bf16_exports_hold_the_rounded_weights(save, scheme):
    run = save(scheme=scheme)
    folder, name = export(run, torch.bfloat16), "model.layers.0.mlp.up_proj.weight"
    weights, model = load_file(folder / "model.safetensors"), load(folder)
    assert {weight.dtype for weight in [*weights.values(), *model.parameters()]} == {torch.bfloat16}
    assert torch.equal(weights[name], model_of(run).named_tensors()[name].bfloat16())
    found, expected = model(random_tokens()).logits, model_of(run)(random_tokens())
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_an_export_trains_searches_and_saves_in_transformers(save, tmp_path):
    run, tokens = save(scheme="hyper", tie_embeddings=True), random_tokens()
    model = load(export(run))
    loss = model(tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(model_of(run)(tokens[:, :-1], tokens[:, 1:]).item(), rel=1e-6)
    loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())
    search = partial(model.generate, tokens, num_beams=3, max_new_tokens=4)
    assert torch.equal(search(use_cache=True), search(use_cache=False))
    with pytest.raises(ValueError, match="output_hidden_states"):
        model(tokens, output_hidden_states=True)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(load(tmp_path / "again")(tokens).logits, model(tokens).logits)


def test_the_check_notices_a_lost_rope_base(save):
    run = save(scheme="pre")
    config = export(run) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 10_000}))
    with pytest.raises(RunError, match="failed its check"):
        check_model(model_of(run), config.parent, SEQ_LEN)


def test_rounding_alone_does_not_fail_the_check(save, monkeypatch):
    monkeypatch.setattr("normstack.analysis.hugging_face.export_check.TOLERANCE", 1e-7)
    run = save(scheme="post", layers=12)
    assert check_model(model_of(run), export(run), SEQ_LEN)[-1].startswith("In fp64")


def test_a_plugin_that_needs_another_library_is_refused(save, plugin, tmp_path):
    file = plugin(f"import numpy\n{PLUGIN}")
    run = save(scheme="twice", plugins=[file])
    before = set(tmp_path.iterdir())
    output = commands.run("export", run, "--out", tmp_path / "out", "--plugin", file, status=2)
    assert f"{file}:1: cannot export `import numpy`" in output
    assert {path.name for path in set(tmp_path.iterdir()) - before} <= {"__pycache__"}


def test_nothing_is_overwritten(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(RunError, match="cannot write"), new_folder(out) as draft:
        (draft / "notes").write_text("ours")
        out.mkdir()
        (out / "notes").write_text("theirs")
    for taken in (out, out / "notes"):
        with pytest.raises(InputError, match="not an empty folder"), new_folder(taken):
            pass
    assert [*tmp_path.iterdir()] == [out] and (out / "notes").read_text() == "theirs"


def test_the_export_in_the_docs_and_the_harness(tiny_config, tmp_path, monkeypatch, capsys):
    run = tmp_path / "runs" / "demo"  # trained, since a random model emits no valid text
    commands.run("train", tiny_config, f"run.dir={run}", "train.steps=40", "optim.lr=3e-2", "model.layers=2")
    (arguments,) = (line for line in example_commands("hugging-face.md") if line[0] == "export")
    output = commands.run(*arguments, before=partial(os.chdir, tmp_path))
    assert len(output.splitlines()) == 5, "a library has spoken"
    monkeypatch.chdir(tmp_path)
    exec(examples("hugging-face.md", "python")[0], {})
    assert capsys.readouterr().out.startswith("def ")

    cases = [{"context": "ab", "answer": " cd"}, {"context": "abc defg", "answer": " h i"}]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    Path("tasks").mkdir()
    task = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "cases.jsonl"}}}
    task |= {"test_split": "test", "doc_to_text": "context", "doc_to_target": "answer"}
    generating = {"generation_kwargs": {"until": ["never"], "max_gen_toks": 8, "do_sample": False}}
    for kind, more in (("loglikelihood", {}), ("generate_until", generating)):
        Path(f"tasks/{kind}.yaml").write_text(json.dumps(task | {"task": kind, "output_type": kind} | more))
    (arguments,) = example_commands("hugging-face.md", "lm_eval")
    arguments[arguments.index("--tasks") + 1] = "tasks/loglikelihood.yaml,tasks/generate_until.yaml"
    options = ["--device", "cpu", "--log_samples", "--output_path", "results"]
    subprocess.run([sys.executable, "-m", "lm_eval", *arguments, *options], env=offline(tmp_path), check=True)

    model, tokenizer = model_of(run), load_tokenizer(run)
    scored, generated = (
        commands.lines(next(Path("results").rglob(f"samples_{kind}*")))
        for kind in ("loglikelihood", "generate_until")
    )
    for case, score, text in zip(cases, scored, generated, strict=True):
        context, whole = tokenizer.encode(case["context"]), tokenizer.encode("".join(case.values()))
        logs = model(torch.tensor([whole]))[0].log_softmax(-1)
        expected = sum(logs[place - 1, whole[place]].item() for place in range(len(context), len(whole)))
        assert float(score["resps"][0][0][0]) == pytest.approx(expected, abs=1e-4)
        for _ in range(8):
            context.append(model(torch.tensor([context]))[0, -1].argmax().item())
        assert text["resps"][0][0] == tokenizer.decode(context[-8:])
        assert len(set(context[-8:])) > 2, "the text should be one that a wrong mask would change"
