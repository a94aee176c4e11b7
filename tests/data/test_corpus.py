import json
import os
import shutil
import subprocess
import sys

import pytest

from normstack.configs.errors import SettingError
from normstack.data_pipeline import builtin
from tests.data.helpers import corpus_of, json_lines, prose, run_prepare, write, write_pair


@pytest.fixture
def copy(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "copy")


def test_identity_follows_tokens_and_shares_but_not_paths(prepared, copy, tmp_path, prepare_into):
    prepare_into(write(tmp_path / "a.jsonl", json_lines(prose(9, seed=1))), "other")
    other = tmp_path / "other"
    identity = corpus_of(prepared, other, weights=[1, 3]).identity
    assert json.loads(json.dumps(identity)) == identity
    assert corpus_of(copy, other, weights=[0.1, 0.3]).identity == identity
    assert corpus_of(copy, other, weights=[1, 2]).identity != identity
    assert corpus_of(other, copy, weights=[3, 1]).identity != identity
    write(copy / "train.bin", b"\7\0" + (copy / "train.bin").read_bytes()[2:])
    assert corpus_of(copy, other, weights=[1, 3]).identity != identity


def test_identity_of_megatron_pairs(tmp_path):
    tokens = list(range(1000))
    same, moved, changed = (
        corpus_of(write_pair(tmp_path / name, content), vocab_size=1000).identity
        for name, content in {"a": tokens, "b": tokens, "c": [*tokens[:500], 0, *tokens[501:]]}.items()
    )
    assert same == moved != changed


def test_another_tokenizer_is_refused(prepared, copy, tmp_path):
    other = tmp_path / "other"
    run_prepare(write(tmp_path / "a.jsonl", json_lines(prose(300, seed=1))), other, vocab_size=600)
    for second in (other, other / "train"):
        with pytest.raises(SettingError, match="different tokenizers"):
            corpus_of(prepared, second)
    with pytest.raises(SettingError, match=r"data\.vocab_size: is 50257.* has 600"):
        corpus_of(prepared, vocab_size=50257)
    with pytest.raises(SettingError, match=r"data\.eos_id: is 7"):
        corpus_of(prepared, eos_id=7)
    shutil.copy(other / "tokenizer.model", copy)
    with pytest.raises(SettingError, match="not the tokenizer that made this data"):
        corpus_of(copy)


def test_describe_gives_tokens_shares_and_epochs(tmp_path):
    small, large = write_pair(tmp_path / "small", [1] * 41), write_pair(tmp_path / "large", [2] * 4001)
    assert corpus_of(small, large, weights=[1, 3], vocab_size=3).describe(100) == [
        f"{small}: 41 tokens, 25.0% of the samples, 2.50 epochs",
        f"{large}: 4,001 tokens, 75.0% of the samples, 0.075 epochs",
    ]


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_a_megatron_pair_needs_what_it_does_not_record(suffix, tmp_path):
    path = f"{write_pair(tmp_path / 'web.v1', range(10))}{suffix}"
    corpus = corpus_of(path, vocab_size=10)
    assert (corpus.eos_id, corpus.tokenizer_file, corpus.has_validation) == (None, None, False)
    with pytest.raises(SettingError, match=r"data\.vocab_size"):
        corpus_of(path)
    for settings in ({"mask_documents": True}, {"eos_id": 10}):
        with pytest.raises(SettingError, match=r"data\.eos_id"):
            corpus_of(path, vocab_size=10, **settings)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("train.bin", lambda data: data[:-2], "train.idx describes"),
        ("train.idx", lambda data: data[:-1], "cut short"),
        ("train.idx", lambda data: b"junk" + data, "not a Megatron index"),
        ("train.idx", lambda data: data[:17] + b"\7" + data[18:], "integer tokens"),
        ("validation.bin", None, "No such file"),
        ("manifest.json", None, "has no manifest.json"),
        ("manifest.json", lambda data: data[:50], "damaged"),
        ("manifest.json", lambda data: b"[]", "damaged"),
        ("manifest.json", lambda data: data.replace(b'version": 1', b'version": 99'), "Upgrade normstack"),
    ],
)
def test_a_damaged_folder_is_refused(name, change, message, copy):
    if change:
        write(copy / name, change((copy / name).read_bytes()))
    else:
        (copy / name).unlink()
    with pytest.raises(SettingError, match=f"data.sources: .*{message}"):
        corpus_of(copy)


def test_wrong_sources_are_refused_before_the_builtin_one_is_prepared(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "stdlib_folder", lambda: pytest.fail("prepared too early"))
    messages = {
        tmp_path / "absent": "does not exist",
        write(tmp_path / "a.jsonl", b""): "Run `normstack prepare`",
        write_pair(tmp_path / "short", range(4)): "4 training tokens, too few",
        "builtin:stdlb": "Did you mean 'builtin:stdlib'",
    }
    for path, message in messages.items():
        with pytest.raises(SettingError, match=message):
            corpus_of("builtin:stdlib", path)
    with pytest.raises(SettingError, match="is empty"):
        corpus_of()


def test_many_ranks_share_one_preparation_of_the_standard_library(tmp_path):
    script = """
import sys
from normstack.configs.schema import DataConfig
from normstack.data_pipeline.corpus import open_corpus
corpus = open_corpus(DataConfig(sources="builtin:stdlib"))
assert (corpus.vocab_size, corpus.has_validation) == (8192, True)
assert "torch" not in sys.modules
print(corpus.identity)
"""
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", script], env=environment, **streams) for _ in range(3)]
    identities, messages = zip(*(rank.communicate(timeout=300) for rank in ranks), strict=True)
    assert [rank.returncode for rank in ranks] == [0, 0, 0], messages
    assert len(set(identities)) == 1
    assert "".join(messages).count("Preparing Python's standard library") == 1
    assert len(list(tmp_path.glob("normstack/*/manifest.json"))) == 1
