import json

import pytest
import torch

from normstack.analysis.bench.peers import hf
from normstack.analysis.bench.plot import best_rates
from normstack.configs.loader import load_config
from normstack.model.blueprint import Blueprint
from normstack.model.decoder import Decoder
from normstack.model.schemes import create_scheme
from tests.commands import lines, run


def test_the_peer_has_our_parameters():
    config = load_config("demo", ["model.scheme=pre", "model.layers=2", "data.vocab_size=128"])
    ours, (theirs, _) = Decoder(Blueprint(config.model, create_scheme(config.model), 128)), hf(config, ())
    assert sum(map(torch.numel, ours.parameters())) == sum(map(torch.numel, theirs.parameters()))


def test_a_step_is_measured_beside_a_peer(tiny_config, tmp_path):
    options = ["--vary", "model.layers=1", "--peer", "hf", "--steps", 1, "--trace", tmp_path]
    run("bench", "step", tiny_config, *options, "--save", tmp_path / "rows.jsonl")
    rows = lines(tmp_path / "rows.jsonl")
    assert [(row["stack"], row["shape"]) for row in rows] == [("normstack", "1x16"), ("hf", "1x16")]
    assert all(row["tokens_per_s"] > 0 for row in rows)
    assert json.loads((tmp_path / "1-normstack.json").read_text())["traceEvents"]
    assert "Did you mean 'titan'" in run("bench", "step", "demo", "--peer", "titen", status=2)


def test_the_plot_takes_each_shape_at_its_best_micro_batch(tmp_path):
    cases = [("24x64", "train.micro_batch=2", 9), ("24x64", "train.micro_batch=4", 7), ("200x8", "", 3)]
    rows = [
        {"stack": "normstack", "shape": shape, "varied": varied, "tokens_per_s": rate}
        for shape, varied, rate in cases
    ]
    rows += [
        rows[0] | {"varied": "model.scheme=keel"},
        {"stack": "hf", "shape": "24x64", "failed": "", "varied": ""},
    ]
    assert best_rates(rows) == {
        "normstack": {"24x64": 9, "200x8": 3},
        "normstack model.scheme=keel": {"24x64": 9},
    }
    saved, picture = tmp_path / "rows.jsonl", tmp_path / "depth.PNG"
    saved.write_text('{"step": 1, "tokens_per_s": 5}\n')  # a run's metrics
    assert "no measured row" in run("bench", "plot", saved, "--out", picture, status=2)
    saved.write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    run("bench", "plot", saved, "--out", picture)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_norms_are_as_accurate_as_their_type_allows(tmp_path):
    run("bench", "norms", "--shape", "64x96", "--save", tmp_path / "rows.jsonl")
    ours = [row for row in lines(tmp_path / "rows.jsonl") if row["code"] == "normstack"]
    assert len(ours) == 6
    for row in ours:
        epsilon = torch.finfo(getattr(torch, row["type"])).eps
        assert (row["output_error"], row["gradient_error"]) == pytest.approx((0, 0), abs=epsilon)
