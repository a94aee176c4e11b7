"""The output is the same however the work was shared out or interrupted."""

import gzip
import os
import signal
import subprocess
import time
import tracemalloc
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from normstack.configs.errors import InputError
from normstack.data_pipeline import encoding, part, progress, readers, tokenizer_training
from normstack.data_pipeline.manifest import Manifest
from normstack.data_pipeline.workers import ordered_map
from tests.data.helpers import COMMAND, contents, corpus_of, documents, json_lines, prose, run_prepare, write

TEXTS = prose(500, words=12)


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """Five files of several jobs each, with a save after every job."""
    for module in (readers, encoding):
        monkeypatch.setattr(module, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(part, "SAVE_SECONDS", 0)
    for number in range(5):
        content = json_lines(TEXTS[number * 100 : number * 100 + 100])
        write(tmp_path / f"in/{number}.jsonl.gz", gzip.compress(content))
    return tmp_path / "in"


@pytest.fixture
def encoded_files(monkeypatch):
    """The file's name for each block that gets encoded."""
    names = []
    encode = encoding.Encoder.__call__

    def spy(self, job):
        names.extend(block.file.path.name for block in job.blocks)
        return encode(self, job)

    monkeypatch.setattr(encoding.Encoder, "__call__", spy)
    return names


def test_workers_change_no_byte(tmp_path):
    file = write(tmp_path / "one.jsonl", json_lines(prose(12_000)))
    for workers in (1, 3):
        run_prepare(file, tmp_path / str(workers), vocab_size=500, workers=workers, held_out=0.1)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


def test_a_stop_before_any_rename_is_continued(shards, tmp_path, prepare_into, encoded_files, monkeypatch):
    """Each save and each published file is a rename."""
    prepare_into(shards, "whole", held_out=0.1)
    blocks = len(encoded_files)
    replace = Path.replace
    for stop_at in count():
        renames = count()

        def stopping_replace(self, target, renames=renames, stop_at=stop_at):
            if next(renames) == stop_at:
                raise KeyboardInterrupt
            return replace(self, target)

        monkeypatch.setattr(Path, "replace", stopping_replace)
        encoded_files.clear()
        out = f"stopped-{stop_at}"
        with suppress(KeyboardInterrupt):
            prepare_into(shards, out, held_out=0.1)
            break
        with pytest.raises(InputError, match="unfinished"):
            corpus_of(tmp_path / out)
        prepare_into(shards, out, held_out=0.1)
        assert contents(tmp_path / out) == contents(tmp_path / "whole")
        assert len(encoded_files) <= blocks + 2  # Only the unsaved job was done twice.
    assert stop_at > 20


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 75)])
def test_a_killed_command_leaves_no_worker_and_continues(number, status, tmp_path, tokenizer_file):
    file = write(tmp_path / "a.jsonl.gz", gzip.compress(json_lines(prose(3000)), 1) * 15)
    command = [*COMMAND, file, "--tokenizer", tokenizer_file, "--held-out", "0", "--workers", "2", "--out"]
    process = subprocess.Popen([*command, tmp_path / "out"], stderr=subprocess.PIPE, text=True)
    tokens = tmp_path / "out/unfinished/train.tokens"
    while process.poll() is None and not (tokens.exists() and tokens.stat().st_size):
        time.sleep(0.002)
    process.send_signal(number)
    # Workers share the pipe, so it ends only once they have.
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == status
    assert not list(tmp_path.glob("out/**/*.bin"))
    for out in ("out", "whole"):
        run_prepare(file, tmp_path / out, tokenizer=tokenizer_file)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_dead_worker_is_an_error_not_a_hang():
    with pytest.raises(BrokenExecutor):
        list(ordered_map(os._exit, [1] * 10, workers=2))


@pytest.mark.parametrize("parts", [1, 2])
def test_a_repaired_shard_keeps_the_work_before_it(parts, shards, tmp_path, prepare_into, encoded_files):
    shard = shards / "3.jsonl.gz"
    whole = shard.read_bytes()
    write(shard, gzip.compress(json_lines(prose(100, seed=1, words=20)))[:-100])
    with pytest.raises(InputError, match="truncated"):
        for number in range(parts):
            prepare_into(shards, parts=parts, part=number)
    write(shard, whole)
    encoded_files.clear()
    prepare_into(shards, parts=parts, part=parts - 1)
    assert set(encoded_files) == {"3.jsonl.gz", "4.jsonl.gz"}
    assert documents(tmp_path / "out") == TEXTS


def test_skipping_may_be_turned_on_midway_but_not_the_split(shards, tmp_path, prepare_into, encoded_files):
    write(shards / "5.jsonl", b"broken\n")
    with pytest.raises(InputError, match="--skip-bad"):
        prepare_into(shards)
    with pytest.raises(InputError, match="unfinished output of a command that differs in --held-out"):
        prepare_into(shards, held_out=0.5)
    encoded_files.clear()
    assert prepare_into(shards, skip_bad=True).skipped == {"broken_json": 1}
    assert encoded_files == ["5.jsonl"]
    assert documents(tmp_path / "out") == TEXTS


def test_a_file_that_changes_after_it_was_read_is_read_again(shards, tmp_path, prepare_into):
    prepare_into(shards, parts=2, part=0)
    write(shards / "0.jsonl.gz", gzip.compress(json_lines(["new"])))
    with pytest.raises(InputError, match="has changed since it was read"):
        prepare_into(shards, parts=2, part=1)
    prepare_into(shards, parts=2, part=0)
    assert documents(tmp_path / "out") == ["new", *TEXTS[100:]]


def test_parts_in_any_order_equal_one_machine(shards, tmp_path):
    options = {"vocab_size": 400, "held_out": 0.1}
    whole = run_prepare(shards, tmp_path / "whole", **options)
    for number in (6, 0, 3, 1, 5, 2):  # More parts than files
        assert run_prepare(shards, tmp_path / "out", parts=7, part=number, **options) is None
    with pytest.raises(InputError, match="unfinished"):
        corpus_of(tmp_path / "out")
    joined = run_prepare(shards, tmp_path / "out", parts=7, part=4, **options)
    assert len(joined.splits["train"].files) == 5
    for split, record in whole.splits.items():
        assert joined.splits[split].model_copy(update={"files": [split]}) == record
        assert documents(tmp_path / "out", split) == documents(tmp_path / "whole", split)
    assert corpus_of(tmp_path / "out").identity == corpus_of(tmp_path / "whole").identity


def test_the_array_script_runs_its_tasks_at_once(shards, tmp_path):
    script = Path(__file__).parents[2] / "launch/examples/prepare_array.sbatch"
    out = tmp_path / "out $(x) 'y'"
    slurm = {"SLURM_ARRAY_TASK_COUNT": "3", "PATH": f"{Path(COMMAND[0]).parent}:{os.environ['PATH']}"}
    tasks = [
        subprocess.Popen(
            ["bash", script, shards, "--out", out, "--vocab-size", "400", "--held-out", "0"],
            env={**os.environ, **slurm, "SLURM_ARRAY_TASK_ID": str(number)},
        )
        for number in range(3)
    ]
    assert [task.wait(timeout=120) for task in tasks] == [0, 0, 0]
    assert documents(out) == TEXTS
    assert len(Manifest.read(out).splits["train"].files) == 3


def test_memory_is_flat_at_ten_times_the_input(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_training, "SAMPLE_BYTES_PER_PIECE", 50)
    monkeypatch.setattr(part, "SAVE_SECONDS", 100)
    peaks = []
    for run, size in enumerate((500, 500, 5000)):  # The first run pays for imports.
        file = write(tmp_path / f"{run}.jsonl", json_lines(text.split(" ", 1)[1] for text in prose(size)))
        tracemalloc.start()
        run_prepare(file, tmp_path / f"out-{run}", vocab_size=400)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_a_log_gets_plain_lines_with_the_time_left(capsys, monkeypatch):
    clock = iter([0, 1, 20])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.progress_display("Encoding", 100_000_000, 1_000_000_000) as show:
        show(105_000_000)
        show(200_000_000)
    assert capsys.readouterr().err == "Encoding: 20.0% of 1,000 MB, 5.0 MB/s, 0:02:40 left\n"
