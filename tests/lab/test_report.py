import csv
import json
import math
import shutil
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest

from normstack.analysis.report.comparison import Comparison
from normstack.analysis.report.max_lr import find_limit
from normstack.analysis.report.page import write_report
from normstack.analysis.report.runs import read_runs
from normstack.analysis.report.sweep_record import SweepRecord
from normstack.analysis.report.tables import best_rows
from normstack.configs.errors import InputError
from normstack.configs.loader import load_config, to_yaml
from normstack.configs.sweep import MaxLrTest
from normstack.data_pipeline.corpus import open_corpus
from normstack.data_pipeline.samples import Samples
from normstack.training.lines import append_line
from tests.commands import lines, run

AWKWARD = '=1+1 <b id="x">$\\frac{$ & {{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((folder / "index.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def made(tiny_config, tmp_path):
    """Writes the folder of a run with these validation losses, one for each step."""

    def make(losses, *settings, state="finished", name=None):
        folder = tmp_path / (name or f"run-{len(list(tmp_path.iterdir()))}")
        folder.mkdir()
        config = load_config(str(tiny_config), [f"train.steps={len(losses)}", *settings])
        (folder / "config.yaml").write_text(to_yaml(config))
        (folder / "run.json").write_text(json.dumps({"format": 1, "state": state}))
        for step, loss in enumerate(losses, start=1):
            line = {"step": step, "tokens": 96 * step, "lr": step / 100, "loss": loss, "val_loss": loss}
            append_line(folder / "metrics.jsonl", line)
        return folder

    return make


def test_the_report_of_a_sweep(swept, tmp_path):
    folder, out = shutil.copytree(swept[1], tmp_path / "runs"), tmp_path / "out"
    drop = {"format": 1, "step": 6, "loss": 2.0, "dropped": [2.5, 2.25]}
    (folder / "learned-2-lr0.03-seed1" / "block_drop.json").write_text(json.dumps(drop))
    assert "warning" not in run("report", folder, folder / "learned-2-lr0.03-seed0", "--out", out).lower()

    figures = [
        "ranking",
        "losses",
        "runs",
        "profiles",
        "angular-distance",
        "grad-norm",
        "gates",
        "block-drop",
    ]
    for kind in ("png", "pdf"):
        assert {path.name for path in out.glob(f"*.{kind}")} == {f"{name}-2.{kind}" for name in figures}
    page = Page(out)
    assert Counter(link.partition(",")[0] for link in page.links if link[0] != "#") == {
        "data:image/png;base64": len(figures)
    }
    assert "Diverged at step 1" in page.text

    losses = [lines(folder / f"learned-2-lr0.03-seed{n}" / "metrics.jsonl")[-1]["val_loss"] for n in (0, 1)]
    learned, bursting = rows(out / "best.csv")
    assert [float(learned[key]) for key in ("best_lr", "loss", "lowest", "highest")] == pytest.approx(
        [0.03, np.mean(losses), min(losses), max(losses)], rel=1e-5
    )
    assert (bursting["loss"], bursting["note"]) == ("", "diverged at every rate")
    assert len(rows(out / "runs.csv")) == 5
    assert len(rows(out / "curves.csv")) == 4 * 6 + 1
    depth = rows(out / "depth.csv")
    assert [row["value"] for row in depth if row["measure"] == "block_drop"] == ["0.5", "0.25"]


def test_gates_that_barely_trained_are_where_they_started(swept):
    (still,), _ = read_runs([swept[1] / "learned-2-lr1e-06-seed0"])
    for name in ("attention_gate", "ffn_gate"):
        assert still.gates()[name].values[0] == pytest.approx([0.25, 0.25], abs=1e-3)


def test_the_best_rate_is_judged_on_shared_seeds_and_never_diverged(made):
    folders = [
        made([2.0], "optim.lr=0.1"),
        made([3.0], "optim.lr=0.1", "run.seed=1"),
        made([2.2], "optim.lr=0.01", "train.micro_batch=1"),
        made([1.0], "optim.lr=1"),
        made([math.nan], "optim.lr=1", "run.seed=1", state="diverged"),
        made([0.5], "optim.lr=0.5", state="stopped"),
        made([9.0], "optim.lr=0.3"),
        made([2.4], "optim.lr=0.1", "optim.name=muon"),
    ]
    comparison = Comparison(*read_runs(folders))
    assert [list(row.values())[:9] for row in best_rows(comparison)] == [
        ["deepnorm, optim.name=muon", 4, 0.1, 2.4, 2.4, 2.4, 1, 1, 0.1],
        ["deepnorm", 4, 0.1, 2.5, 2.0, 3.0, 2, 4, 0.1],
    ]
    assert comparison.outcome(comparison.runs[6]) == "stalled"
    assert comparison.warnings() == [f"Not finished, and so not ranked: {folders[5]}."]


def test_the_unigram_loss_is_that_of_the_validation_tokens(made):
    comparison = Comparison(*read_runs([made([1.0])]))
    corpus = open_corpus(comparison.runs[0].config.data)
    stream = corpus.sources[0].streams["train"]
    counts = Counter(stream.read(0, stream.tokens).tolist())
    targets = Samples(corpus, 16, 0, "validation").read(0, 6)[:, 1:].ravel()
    expected = np.mean([math.log((stream.tokens + 340) / (counts[token] + 1)) for token in targets])
    assert list(comparison.unigram.values()) == pytest.approx([expected])


def test_unfair_comparisons_are_flagged_and_names_stay_text(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [made([3.0]), made([4.0, 3.0], f"data.sources=/{AWKWARD}", name=AWKWARD)]
    write_report([folder.relative_to(tmp_path) for folder in folders], tmp_path / "out")
    page = Page(tmp_path / "out")
    assert "differ in their data" in page.text
    assert "96 tokens (run-0); 192 tokens" in page.text
    assert AWKWARD in page.text
    assert "b" not in page.tags
    assert [row["run"] for row in rows(tmp_path / "out" / "runs.csv")] == ["run-0", f"'{AWKWARD}"]


def test_a_report_replaces_only_its_own_files(made, tmp_path):
    ramp, out = made([5.0, 4.0, 3.0, 3.0, 3.0]), tmp_path / "out"
    with pytest.raises(InputError, match="holds files, but no report"):
        write_report([ramp], ramp)
    write_report([made([3.0], state="running"), made([3.0], "model.layers=9", state="diverged")], out)
    assert (out / "depth.png").exists()
    (out / "max_lr.csv").write_text("mine")
    SweepRecord(runs=[ramp.name, "later"], max_lr_test=MaxLrTest()).write(tmp_path)
    with pytest.raises(InputError, match="is not from a report"):
        write_report([tmp_path], out)
    (out / "max_lr.csv").rename(out / "notes.csv")
    write_report([tmp_path], out)
    assert (out / "notes.csv").read_text() == "mine"
    assert [path.name for path in out.glob("*.png")] == ["max-lr.png"]
    assert [(row["max_lr"], row["ending"]) for row in rows(out / "max_lr.csv")] == [("0.03", "plateau")]
    assert "Not started" in Page(out).text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sweep.json", '{"format": 2}', "newer normstack"),
        ("sweep.json", '{"format": 1, "runs": ["../x"]}', "not a sweep's record"),
        ("block_drop.json", '{"format": 2}', "newer normstack"),
        ("block_drop.json", '{"format": 1, "step": 1, "loss": 1, "dropped": [1]}', "damaged"),
        ("metrics.jsonl", '{"step": "one"}', "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_named(made, name, content, message):
    folder = made([1.0])
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_runs([folder])[0][0].block_drop()


def test_a_wrong_folder_is_refused(tmp_path):
    assert "does not exist" in run("report", tmp_path / "none", "--out", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("losses", "healthy", "has_diverged", "limit"),
    [
        ([9, 8, 7, 6, 5], None, False, (5, "none")),
        ([9, 8, 12, 6, 5], None, False, (5, "none")),
        ([9, 8, 7.99, 7.99, 8.1], None, False, (2, "plateau")),
        ([9, 8, 7, 9, 10], None, False, (3, "spike")),
        ([9, 8, 7, math.nan, math.nan], None, True, (3, "spike")),
        ([9, 8.9, 8.8, 8.7, 8.6], [9, 8, 7, 6, 5], False, (2, "slow")),
    ],
)
def test_the_maximum_rate(losses, healthy, has_diverged, limit):
    found = find_limit(
        np.arange(1, 6), np.array(losses), np.array(healthy or losses), MaxLrTest(), has_diverged
    )
    assert found == limit
