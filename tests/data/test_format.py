"""`format_v1` was prepared by the first release. Never regenerate it, or change a number here:
users' prepared data must stay readable, and their runs must resume on the same samples."""

from pathlib import Path

import pytest

from normstack.data_pipeline.order import Permutation
from normstack.data_pipeline.samples import Samples
from tests.data.helpers import contents, corpus_of, documents, json_lines, run_prepare, write, write_pair

FOLDER = Path(__file__).with_name("format_v1")
TEXTS = [f"Block {number} adds\tits branch to the stream,\r\n  then normalises 深度." for number in range(12)]
HELD_OUT = [0, 9]


def test_version_1_opens_with_the_same_identity():
    corpus = corpus_of(FOLDER)
    assert corpus.identity == {
        "tokenizer": "685b80e965c50ed1d83ce95cab64c8a69d38b2fd6b0af06c205aead9d8022756",
        "vocab_size": 330,
        "tokens": ["202 e7003a3f5cb621019b7228301a395e25"],
        "weights": ["1"],
    }
    assert corpus.eos_id == 2
    assert documents(FOLDER, "validation") == [TEXTS[number] for number in HELD_OUT]
    assert documents(FOLDER) == [text for number, text in enumerate(TEXTS) if number not in HELD_OUT]


def test_the_same_documents_still_give_the_same_files(tmp_path):
    file = write(tmp_path / "a.jsonl", json_lines(TEXTS))
    run_prepare(file, tmp_path / "out", tokenizer=FOLDER, held_out=0.25)
    made, pinned = contents(tmp_path / "out"), contents(FOLDER)
    del made["manifest.json"], pinned["manifest.json"]  # It has a hash of the input's path and time.
    assert made == pinned
    assert corpus_of(tmp_path / "out").identity == corpus_of(FOLDER).identity


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train", [[311, 282, 284, 290, 287], [292, 297, 323, 293, 311]]),
        ("validation", [[292, 297, 60, 293, 311], [280, 297, 295, 294, 296]]),
    ],
)
def test_the_samples_of_version_1(split, expected):
    assert Samples(corpus_of(FOLDER), 4, 7, split).read(0, 2).tolist() == expected


def test_the_order_of_a_blend(tmp_path):
    pairs = [write_pair(tmp_path / str(first), range(first, first + 100)) for first in (0, 100, 200)]
    samples = Samples(corpus_of(*pairs, weights=[0.5, 0.2, 0.3], vocab_size=300), 4, 7, "train")
    assert samples.read(0, 10)[:, 0].tolist() == [52, 232, 20, 184, 48, 256, 28, 112, 4, 280]
    assert samples.read(10**12, 10)[:, 0].tolist() == [44, 232, 92, 100, 84, 216, 20, 180, 32, 220]
    assert Permutation(10**12, "train 7 0 0")[5] == 125106026612
