import pytest

from tests.data.helpers import json_lines, prose, run_prepare, write


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """A small prepared folder with both splits. Tests that change it work on a copy."""
    root = tmp_path_factory.mktemp("prepared")
    texts = [*prose(300), "if x:\n        return  y\n" * 50]
    run_prepare(write(root / "in.jsonl", json_lines(texts)), root / "out", vocab_size=600, held_out=0.1)
    return root / "out"


@pytest.fixture(scope="session")
def tokenizer_file(prepared):
    return prepared / "tokenizer.model"


@pytest.fixture
def prepare_into(tmp_path, tokenizer_file):
    """Prepares inputs with the shared tokenizer, in `tmp_path / out`."""

    def prepare(inputs, out="out", **options):
        return run_prepare(inputs, tmp_path / out, **{"tokenizer": tokenizer_file, **options})

    return prepare
