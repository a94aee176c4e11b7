import json
import random

import pytest

from tests import commands


@pytest.fixture(scope="session")
def tiny_corpus(tmp_path_factory):
    """A prepared folder of a few thousand tokens, so that a short run reaches its second epoch."""
    folder = tmp_path_factory.mktemp("tiny")
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnop", k=5)) for _ in range(30)]
    texts = [" ".join((words * 2)[start : start + 20]) + f" {n}" for n in range(80) for start in [n * 7 % 30]]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = ["--vocab-size", 340, "--held-out", 0.15, "--workers", 1]
    commands.run("prepare", folder / "text.jsonl", "--out", folder / "data", *options)
    return folder / "data"


@pytest.fixture(scope="session")
def tiny_config(tiny_corpus):
    """A config that trains in about a second. Tests add their own `run.dir`."""
    path = tiny_corpus.parent / "tiny.yaml"
    settings = {
        "model": {"layers": 4, "width": 16, "heads": 2},
        "data": {"sources": str(tiny_corpus), "seq_len": 16},
        "train": {"steps": 12, "global_batch": 6, "micro_batch": 2, "checkpoint_every": 4, "eval_every": 6}
        | {"eval_batches": 1, "precision": "fp32", "deterministic": commands.ON_GPU},
        "optim": {"lr": 3e-3, "warmup_steps": 4, "eps": 1e-6},
        "launch": {"procs": 1},
    }
    path.write_text(json.dumps(settings))
    return path
