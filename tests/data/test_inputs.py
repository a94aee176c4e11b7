"""Every way of storing the same documents gives those documents."""

import bz2
import codecs
import gzip
import lzma
import os

import pyarrow
import pyarrow.parquet
import pytest

from normstack.data_pipeline import readers
from normstack.data_pipeline.readers import zstd
from tests.data.helpers import HARD_DOCUMENTS, documents, json_lines, prose, run_prepare, write

TEXTS = HARD_DOCUMENTS + prose(20)
CLEAN = json_lines(TEXTS)
HALVES = json_lines(TEXTS[:5]), json_lines(TEXTS[5:])


def long_window(data):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return packer.compress(data) + packer.flush()


SAVED_FORMS = {
    "plain.jsonl": CLEAN,
    "plain.ndjson": CLEAN,
    "c4-train.00000-of-01024.json.gz": gzip.compress(CLEAN),
    "UPPER.JSONL.GZ": gzip.compress(CLEAN),
    "members.jsonl.gz": b"".join(map(gzip.compress, HALVES)),
    "frames.jsonl.zst": b"".join(map(zstd.compress, HALVES)),
    "long.jsonl.zstd": long_window(CLEAN),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "boms.jsonl": b"".join(codecs.BOM_UTF8 + half for half in HALVES),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \t\n\n"),
    "no [last] newline*.jsonl": CLEAN.rstrip(),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_json_lines_as_people_save_them(name, tmp_path, prepare_into, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK_BYTES", 100)
    manifest = prepare_into(write(tmp_path / name, SAVED_FORMS[name]))
    assert documents(tmp_path / "out") == TEXTS
    assert manifest.skipped == {}
    assert manifest.splits["train"].bytes == len("".join(TEXTS).encode())
    assert manifest.splits["train"].documents == len(TEXTS)


@pytest.mark.parametrize(
    "kind", [pyarrow.string(), pyarrow.large_string(), pyarrow.dictionary(pyarrow.int32(), pyarrow.string())]
)
def test_parquet_with_a_chosen_column(kind, tmp_path, prepare_into):
    texts = TEXTS * 5
    table = pyarrow.table({"text": range(len(texts)), "body": pyarrow.array(texts, kind)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=50)
    prepare_into(tmp_path / "a.parquet", field="body")
    assert documents(tmp_path / "out") == texts


def test_a_text_file_is_one_document(tmp_path, prepare_into):
    write(tmp_path / "in/a.py", codecs.BOM_UTF8 + b"one\r\n\r\n\ttwo\r\n")
    write(tmp_path / "in/b.txt.gz", gzip.compress("深度\n".encode()))
    write(tmp_path / "in/blank.txt", b"\n \n")
    assert prepare_into(tmp_path / "in").skipped == {"empty": 1}
    assert documents(tmp_path / "out") == ["one\r\n\r\n\ttwo\r\n", "深度\n"]


@pytest.mark.parametrize("unit", ["a b\nc\n\n", "a b\r\nc\r\n\r\n", "a line\n", "word ", "深🙂"])
def test_a_large_text_file_is_cut_without_loss(unit, tmp_path, prepare_into):
    text = unit * (readers.MAX_WHOLE_TEXT_BYTES // len(unit.encode()) + 5000)
    prepare_into(write(tmp_path / "large.txt", text.encode()))
    sections = documents(tmp_path / "out")
    assert "".join(sections) == text
    assert max(len(section.encode()) for section in sections) <= readers.TEXT_SECTION_BYTES
    assert not unit.isascii() or all(section.endswith(unit) for section in sections)


def test_folders_and_globs_give_each_file_once_in_order(tmp_path, prepare_into):
    for name in ("b", "a", "deep/c", ".git/hidden", ".hidden"):
        write(tmp_path / "in" / name, name.encode())
    (tmp_path / "in/deep/loop").symlink_to(tmp_path / "in")
    write(tmp_path / "more/1/x.txt", b"x")
    write(tmp_path / "more/1/y.md", b"y")
    prepare_into([tmp_path / "more/**/*.txt", tmp_path / "in", tmp_path / "in/a"])
    assert documents(tmp_path / "out") == ["x", "a", "b", "deep/c"]


def test_a_file_name_need_not_be_utf8(tmp_path, prepare_into):
    write(tmp_path / "in" / os.fsdecode(b"caf\xe9.txt"), b"text")
    prepare_into(tmp_path / "in")
    assert documents(tmp_path / "out") == ["text"]


def test_output_inside_the_input_is_not_read(tmp_path, prepare_into):
    write(tmp_path / "in/a.txt", b"text")
    assert prepare_into(tmp_path / "in", "in/out") == prepare_into(tmp_path / "in", "in/out")


def test_duplicates_never_straddle_the_split(tmp_path):
    texts = prose(1000, words=5)
    write(tmp_path / "in/a.jsonl", json_lines(texts))
    write(tmp_path / "in/b.jsonl.gz", gzip.compress(json_lines(texts[::-1])))
    run_prepare(tmp_path / "in", tmp_path / "out", vocab_size=400, held_out=0.2)
    train, validation = documents(tmp_path / "out"), documents(tmp_path / "out", "validation")
    assert sorted(train + validation) == sorted(texts * 2)
    assert set(train).isdisjoint(validation)
    assert 150 < len(set(validation)) < 250
