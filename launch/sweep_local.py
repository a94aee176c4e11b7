"""Runs a sweep on this machine, several runs at once."""

import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

from normstack.configs.errors import ExitStatus, InputError
from normstack.configs.messages import say
from normstack.configs.schema import Config
from normstack.data_pipeline.workers import usable_cores
from normstack.launch.ranks import check_memory, count_ranks, run_ranks
from normstack.launch.supervisor import start_child
from normstack.launch.sweep_folder import state_of
from normstack.launch.train_command import train_on_rank
from normstack.training.lines import read_lines
from normstack.training.run_folder import RunFolder
from normstack.training.stopping import listen_for_stop, stop_requested

LOG_NAME = "train.log"


def run_locally(runs: Sequence[Config], jobs: int | None) -> ExitStatus:
    """A run that fails does not hold up the others."""
    ranks, gpus = max(map(count_ranks, runs)), _visible_gpus()
    for config in runs:
        check_memory(config, count_ranks(config))
    if not gpus:  # once, for all the forked runs
        import normstack.training.loop  # noqa: F401
    free = slots(gpus, usable_cores(), ranks, jobs, len(runs))
    waiting, status = deque(runs), ExitStatus.FINISHED
    running: dict[int, tuple[Any, Config, dict[str, str]]] = {}
    listen_for_stop()
    while running or (waiting and not stop_requested()):
        while waiting and free and not stop_requested():
            config, slot = waiting.popleft(), free.pop(0)
            process = start_child(_run_logged, (config, slot), "spawn" if gpus else "fork")
            running[process.sentinel] = process, config, slot
        ended = wait(list(running), timeout=0.2)
        for sentinel, (process, config, slot) in list(running.items()):
            if sentinel in ended:
                process.join()
                del running[sentinel]
                free.append(slot)
                if process.exitcode not in (ExitStatus.FINISHED, ExitStatus.DIVERGED):
                    is_stop = process.exitcode == ExitStatus.STOPPED and status != ExitStatus.CRASHED
                    status = ExitStatus.STOPPED if is_stop else ExitStatus.CRASHED
                done = len(runs) - len(waiting) - len(running)
                say(f"[{done}/{len(runs)}] {config.run.dir.name}: {_outcome(config, process.exitcode)}")
            elif stop_requested() and process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
    return ExitStatus.STOPPED if waiting and status == ExitStatus.FINISHED else status


def slots(gpus: Sequence[str], cores: int, ranks: int, jobs: int | None, runs: int) -> list[dict[str, str]]:
    """The environment of each run that may be under way at once."""
    room = max(1, (len(gpus) or cores) // ranks)
    count = min(jobs or room, runs)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // (count * ranks)))
    found = [{"OMP_NUM_THREADS": threads} for _ in range(count)]
    for number, slot in enumerate(found if gpus else ()):
        slot["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[number % room * ranks :][:ranks])
    return found


def _visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(number) for number in range(count)]


def _run_logged(config: Config, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    import torch

    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    config.run.dir.mkdir(exist_ok=True)
    with (config.run.dir / LOG_NAME).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        run_ranks(config, count_ranks(config), train_on_rank)
    except InputError as error:
        sys.exit(f"error: {error}")


def _outcome(config: Config, status: int) -> str:
    folder = RunFolder(config.run.dir)
    if status == ExitStatus.FINISHED:
        (last,) = deque(read_lines(folder.metrics), maxlen=1)
        name, key = ("validation loss", "val_loss") if last.get("val_loss") else ("loss", "loss")
        return f"finished, {name} {last[key]:.4f}"
    if status in (ExitStatus.DIVERGED, ExitStatus.STOPPED):
        return f"{state_of(config)} at step {folder.read_record().get('step', 0)}"
    return f"failed with status {status}; see {folder.path / LOG_NAME}"
