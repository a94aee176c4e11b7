import bz2
import gzip
import lzma
import os

import pyarrow
import pyarrow.parquet
import pytest

from normstack.configs.errors import InputError
from normstack.data_pipeline import readers
from normstack.data_pipeline.readers import zstd
from tests.data.helpers import contents, corpus_of, documents, json_lines, prose, run_prepare, write

TEXTS = prose(30)
BAD_LINES = {
    "cut": (b'{"text": "cut', "broken_json", "not one JSON object"),
    "array": (b'["text"]', "broken_json", "it is an array"),
    "nested": (b"[" * 100_000, "broken_json", "nesting"),
    "latin": (b'{"text": "caf\xe9"}', "bad_utf8", "0xE9 is not valid UTF-8"),
    "surrogate": (b'{"text": "\\ud83d"}', "bad_utf8", "surrogate"),
    "field": (b'{"content": "x", "url": "y"}', "missing_field", "no field 'text'.*content, url"),
    "null": (b'{"text": null}', "not_text", "holds null"),
    "number": (b'{"text": 7}', "not_text", "holds a number"),
    "long": (b'{"text": "' + b"x" * 300_000 + b'"}', "too_long", "longer than the limit"),
}


@pytest.mark.parametrize("case", BAD_LINES)
def test_a_bad_line_stops_with_its_place_or_is_counted(case, tmp_path, prepare_into, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(readers, "MAX_LINE_BYTES", 200_000)
    line, reason, message = BAD_LINES[case]
    file = write(tmp_path / "a.jsonl", json_lines(TEXTS[:20]) + b"\n" + line + b"\n" + json_lines(TEXTS[20:]))
    with pytest.raises(InputError, match=rf"a\.jsonl:22: .*{message}.*--skip-bad"):
        prepare_into(file)
    with pytest.raises(InputError, match="unfinished"):
        corpus_of(tmp_path / "out")
    assert prepare_into(file, skip_bad=True).skipped == {reason: 1}
    assert documents(tmp_path / "out") == TEXTS


def test_a_worker_reports_the_place_too(tmp_path, prepare_into):
    file = write(tmp_path / "a.jsonl", json_lines(prose(4000)) + b"{")
    with pytest.raises(InputError, match=r"a\.jsonl:4001: "):
        prepare_into(file, workers=2)


@pytest.mark.parametrize("lines", [2, 300_000])
def test_bad_utf8_in_text_names_the_line(lines, tmp_path):
    file = write(tmp_path / "a.txt", b"fine\n" * lines + b"caf\xe9\n")
    with pytest.raises(InputError, match=rf"a\.txt:{lines + 1}: byte 0xE9"):
        run_prepare(file, tmp_path / "out")


def test_a_wrong_field_can_be_corrected_in_the_same_folder(tmp_path, prepare_into):
    file = write(tmp_path / "a.jsonl", json_lines(TEXTS, "Text"))
    with pytest.raises(InputError, match="Did you mean 'Text'"):
        prepare_into(file)
    prepare_into(file, field="Text")
    assert documents(tmp_path / "out") == TEXTS


def test_parquet_faults(tmp_path, prepare_into):
    file = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"] * 99 + [None], "id": range(100)}), file)
    with pytest.raises(InputError, match=r"a\.parquet, row 100: 'text' holds null"):
        prepare_into(file)
    with pytest.raises(InputError, match=r"no field 'body'.*id, text"):
        prepare_into(file, field="body")
    with pytest.raises(InputError, match="'id' holds int64"):
        prepare_into(file, field="id")
    assert prepare_into(file, skip_bad=True).skipped == {"not_text": 1}
    write(file, file.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"a\.parquet is truncated"):
        prepare_into(file, "cut", skip_bad=True)


@pytest.mark.parametrize("kept", [0, 0.5, 0.99999])
@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("zst", zstd), ("bz2", bz2), ("xz", lzma)])
def test_a_truncated_archive_is_an_error_even_when_skipping(suffix, library, kept, tmp_path, prepare_into):
    packed = library.compress(json_lines(prose(1000)))
    write(tmp_path / "in/a.txt", b"a good file")
    write(tmp_path / f"in/b.jsonl.{suffix}", packed[: int(len(packed) * kept)])
    with pytest.raises(InputError, match=rf"b\.jsonl\.{suffix} is (truncated|empty)"):
        prepare_into(tmp_path / "in", skip_bad=True)
    assert not list(tmp_path.glob("out/**/*.bin"))


@pytest.mark.parametrize("trains_tokenizer", [False, True])
@pytest.mark.parametrize("content", [b"", b"\r\n\n", b'{"text": ""}\n', b"broken\n"])
def test_a_corpus_without_documents_is_an_error(content, trains_tokenizer, tmp_path, prepare_into):
    options = {"tokenizer": None} if trains_tokenizer else {}
    with pytest.raises(InputError, match="no documents"):
        prepare_into(write(tmp_path / "a.jsonl", content), skip_bad=True, **options)
    assert not (tmp_path / "out/manifest.json").exists()


def test_unusable_inputs(tmp_path, prepare_into):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("nowhere")
    write(tmp_path / "a.tar.gz", b"")
    messages = {
        "absent*": "No file or folder matches",
        "empty": "no files",
        "pipe": "not a regular file",
        "dangling": "No such file",
        "a.tar.gz": "Unpack it",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            prepare_into(tmp_path / name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_size": 500}, "not both"),
        ({"held_out": 1.0}, "--held-out is a share"),
        ({"held_out": float("nan")}, "--held-out is a share"),
        ({"held_out": 0.999999}, "Every document was held out"),
        ({"parts": 4}, "from 0 to 3"),
        ({"parts": 4, "part": 4}, "from 0 to 3"),
        ({"eos_token": "<end>"}, "has no token '<end>'"),
    ],
)
def test_wrong_options(options, message, tmp_path, prepare_into):
    with pytest.raises(InputError, match=message):
        prepare_into(write(tmp_path / "a.txt", b"text"), **options)


@pytest.mark.parametrize("name", ["train.bin", "unfinished/notes.txt"])
def test_other_files_are_never_overwritten(name, tmp_path, prepare_into):
    precious = write(tmp_path / "out" / name, b"mine")
    with pytest.raises(InputError, match="already holds"):
        prepare_into(write(tmp_path / "a.txt", b"text"))
    assert precious.read_bytes() == b"mine"


def test_finished_output_is_kept_and_never_passed_off_as_new(tmp_path, prepare_into):
    file = write(tmp_path / "a.txt", b"text")
    prepare_into(file)
    before = contents(tmp_path / "out")
    prepare_into(file)
    with pytest.raises(InputError, match="differs in --held-out"):
        prepare_into(file, held_out=0.5)
    with pytest.raises(InputError, match="sizes or times"):
        prepare_into(write(file, b"other text"))
    assert contents(tmp_path / "out") == before
