import json
import os
import random
import shutil
import signal
import time
from functools import partial

import pytest
import torch

from normstack.parallel.checkpoint_folder import checksum
from tests import commands
from tests.training import faults
from tests.training.runs import assert_same_run, column, curve, logged_steps, record, saved_steps, tensors

pytestmark = pytest.mark.skipif(commands.ON_GPU, reason="plants faults, which reach forked ranks only")


def stop_at(step):
    return partial(faults.at_step, step, partial(faults.send_self, signal.SIGUSR1))


@pytest.mark.parametrize(
    "settings",
    [
        "train.steps=40 train.global_batch=16",
        "launch.procs=4 parallel.tensor=2 parallel.pipeline=2 model.tie_embeddings=true train.precision=bf16",
        "launch.procs=2 parallel.zero=3 train.precision=bf16",
        "launch.procs=2 parallel.zero=2 parallel.offload=true",
    ],
)
def test_a_stopped_run_continues_bit_for_bit(train, tmp_path, settings):
    output = train(*settings.split(), name="unbroken")
    is_long = "steps=40" in settings
    if is_long:
        assert float(output.partition(" epochs")[0].split()[-1]) * 35 / 40 > 1  # step 35 is in a later epoch
    for step in (2, 9, 35) if is_long else (5,):
        assert f"Stopped on request after step {step}" in train(
            *settings.split(), before=stop_at(step), status=75
        )
        assert record(tmp_path / "run")["state"] == "stopped"
    assert "Resuming from" in train(*settings.split())
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_run_moves_between_layouts_with_its_optimizer_and_samples(train, tmp_path, unbroken):
    layouts = [
        "launch.procs=4 parallel.tensor=2 parallel.pipeline=2 parallel.sequence=true",
        "launch.procs=5 parallel.zero=3",
        "launch.procs=2 parallel.pipeline=2 parallel.interleave=2",
        "launch.procs=4 parallel.tensor=2 parallel.zero=2 parallel.offload=true",
        "launch.procs=7",  # more ranks than sequences
    ]
    for step, layout in zip((2, 4, 7, 9, 11), layouts, strict=True):
        train(*layout.split(), before=stop_at(step), status=75)
    train()
    assert curve(tmp_path / "run") == [pytest.approx(line, rel=1e-5) for line in curve(unbroken)]
    found, expected = tensors(tmp_path / "run", 12), tensors(unbroken, 12)
    assert max((found[key] - expected[key]).norm() / expected[key].norm() for key in expected) < 1e-4
    diagnostics = [commands.lines(run / "diagnostics.jsonl") for run in (tmp_path / "run", unbroken)]
    for moved, plain in zip(*diagnostics, strict=True):
        assert moved["model_update"] == pytest.approx(plain["model_update"], rel=1e-3)


def kill_at_random(config, run, settings, kills, seed):
    """SIGKILL the job, or one of its ranks, `kills` times, each at a random moment near some step."""
    generator = random.Random(seed)
    for _ in range(kills):
        target = (saved_steps(run) or [0])[-1] + generator.randrange(6)
        job = commands.start("train", config, f"run.dir={run}", *settings)
        job.wait_until(lambda job=job, target=target: "watch" in job.output and logged_steps(run) >= target)
        time.sleep(generator.uniform(0, 0.05))
        os.kill(generator.choice(job.processes(with_helpers=False)), signal.SIGKILL)
        assert job.wait().status not in (0, 2, 3, 75), job.output
        while job.processes():
            time.sleep(0.01)


def test_kills_at_random_moments_lose_nothing(train, tiny_config, tmp_path):
    settings = ["launch.procs=2", "train.steps=80", "train.checkpoint_every=2", "train.keep_last=1"]
    train(*settings, name="unbroken")
    kill_at_random(tiny_config, tmp_path / "run", settings, kills=5, seed=0)
    train(*settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-80"]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-0.safetensors", flip_a_byte),
        ("rank-0.safetensors", lambda path: path.unlink()),
        ("index.json", lambda path: path.write_bytes(b"")),
        ("manifest.json", flip_a_byte),
        ("manifest.sha256", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train, finished, unbroken, name, damage):
    damage(finished / "checkpoints/step-12" / name)
    output = train()
    assert f"step-12 is damaged: {name}" in output
    assert "step-8." in output
    assert len(list(finished.glob("checkpoints/step-12.damaged-*"))) == 1
    assert_same_run(finished, unbroken)


def test_a_run_without_an_intact_checkpoint_never_starts_afresh(train, finished, unbroken):
    for path in finished.glob("checkpoints/*/rank-0.safetensors"):
        flip_a_byte(path)
    for _ in range(2):
        assert "no checkpoint is intact" in train(status=2)
    shutil.rmtree(finished / "checkpoints")
    assert "had reached step 12" in train(status=2)
    assert curve(finished) == curve(unbroken)


def test_a_checkpoint_from_a_newer_release_is_refused(train, finished):
    manifest = finished / "checkpoints/step-12/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 999}))
    manifest.with_suffix(".sha256").write_text(checksum(manifest))
    assert "newer normstack" in train(status=2)


def limit_file_size():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_full_disk_keeps_the_last_good_checkpoint(train, finished):
    output = train("train.steps=16", "train.keep_last=1", before=limit_file_size, status=1)
    assert "cannot write the checkpoint of step 16" in output
    assert "Traceback" not in output
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == [
        "step-12",
        "step-4",
        "step-8",
    ]
    train("train.steps=16")
    assert column(finished, "step") == list(range(1, 17))


def test_the_last_n_and_every_kth_checkpoint_stay(train, tmp_path):
    train("train.checkpoint_every=1", "train.keep_last=2", "train.keep_every=5")
    assert saved_steps(tmp_path / "run") == [5, 10, 11, 12]


@pytest.mark.parametrize(
    ("setting", "difference"),
    [
        ("model.scheme=pre", "model.scheme deepnorm -> pre"),
        ("model.layers=5", "model.layers 4 -> 5"),
        ("run.seed=1", "run.seed 0 -> 1"),
        ("data.seq_len=8", "data.seq_len 16 -> 8"),
        ("train.global_batch=4", "train.global_batch 6 -> 4"),
    ],
)
def test_another_model_or_other_samples_are_refused(train, finished, unbroken, setting, difference):
    assert difference in train(setting, status=2)
    assert (finished / "config.yaml").read_text() == (unbroken / "config.yaml").read_text()


def test_data_may_move_but_not_change(train, finished, tiny_corpus, tmp_path):
    moved = shutil.copytree(tiny_corpus, tmp_path / "moved")
    assert "data.sources" in train(f"data.sources=['{moved}', '{tiny_corpus}']", status=2)
    assert "train.steps 12 -> 14" in train(f"data.sources={moved}", "train.steps=14", "train.log_every=7")
    assert column(finished, "step") == [*range(1, 13), 14]


def test_a_finished_run_stays_as_it_is(train, finished, unbroken):
    assert "Finished at step 12" in train()
    assert "Finished at step 12" in train("train.steps=3")
    assert_same_run(finished, unbroken)


def test_a_branch_continues_from_any_checkpoint(train, tmp_path, unbroken):
    start = f"run.start_from={unbroken}/checkpoints/step-4"
    train(start, before=stop_at(6), status=75)
    train(start)
    assert curve(tmp_path / "run") == curve(unbroken)[4:]
    assert "another model" in train(start, "model.width=32", name="wider", status=2)
    assert "counts the 4 steps" in train(start, "train.steps=4", name="short", status=2)
    assert "step-12" in train(f"run.start_from={unbroken}", name="vague", status=2)
    assert "starts from its beginning" in train(start, "data.seq_len=8", name="shorter")


def test_two_jobs_cannot_write_one_folder(train, tiny_config, tmp_path):
    first = commands.start(
        "train", tiny_config, f"run.dir={tmp_path}/run", before=partial(faults.at_step, 2, faults.hang)
    )
    first.wait_until(lambda: logged_steps(tmp_path / "run"))
    assert "another job is writing" in train(status=2)
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    train()


@pytest.mark.parametrize("name", ["config.yaml", "tokenizer.model", "tokenizer_config.json"])
def test_a_folder_of_other_files_is_not_overwritten(train, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert "is not a run" in train(name=".", status=2)
    assert (tmp_path / name).read_text() == "mine"


def test_tensors_are_saved_whole_and_once(train, tmp_path):
    train(
        "launch.procs=4",
        "parallel.tensor=2",
        "parallel.pipeline=2",
        "model.tie_embeddings=true",
        "train.steps=1",
    )
    saved = tensors(tmp_path / "run", 1)
    assert saved["model.embed_tokens.weight", "weight"].shape == torch.Size([340, 16])
    on_disk = sum(path.stat().st_size for path in tmp_path.glob("run/checkpoints/step-1/*.safetensors"))
    assert on_disk == pytest.approx(4 * sum(value.numel() for value in saved.values()), rel=0.15)


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(train, tmp_path):
    assert "Use more ranks or a smaller model" in train("model.layers=20000", "model.width=4096", status=2)
    assert not (tmp_path / "run").exists()
