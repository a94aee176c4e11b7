"""Runs commands and multi-rank functions in processes forked from a server that has done the slow imports."""

import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

DEADLINE_SECONDS = 600
ON_GPU = torch.cuda.device_count() > 0

_server = multiprocessing.get_context("forkserver")
if not ON_GPU:  # a process that has touched CUDA cannot fork
    _server.set_forkserver_preload(
        ["normstack.training.loop", "normstack.analysis.verify", "normstack.launch.cli"]
    )


class Job:
    def __init__(self, action):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = _server.Process(target=_run_logged, args=(action, self._log.name))
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait(self):
        self._process.join(DEADLINE_SECONDS)
        if self._process.is_alive():
            os.killpg(self.pid, signal.SIGKILL)
            raise TimeoutError(self.output)
        self.status = self._process.exitcode
        return self

    def expect(self, status):
        assert self.wait().status == status, self.output
        return self.output

    def wait_until(self, condition):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            assert self._process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.01)

    def processes(self, with_helpers=True):
        """The living processes of this job, the command itself first. Ranks start helpers, such as git."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            try:
                state, parent, group = stat.read_text().rpartition(")")[2].split()[:3]
                is_tracker = b"resource_tracker" in (stat.parent / "cmdline").read_bytes()
            except OSError:
                continue
            pid = int(stat.parent.name)
            is_wanted = not is_tracker and (with_helpers or self.pid in (pid, int(parent)))
            if int(group) == self.pid and state != "Z" and is_wanted:
                found.append(pid)
        return sorted(found, key=lambda pid: (pid != self.pid, pid))


def start(*arguments, before=None):
    """Start `normstack ARGUMENTS`. `before` runs first in that process, and so before its ranks fork."""
    return Job(partial(_command, [str(argument) for argument in arguments], before))


def run(*arguments, status=0, before=None):
    return start(*arguments, before=before).expect(status)


def on_ranks(ranks, function, *arguments):
    """The leader's result of `function(world, *arguments)`."""
    with tempfile.NamedTemporaryFile() as result:
        Job(partial(_launch, ranks, partial(_work, function, arguments, result.name))).expect(0)
        return pickle.loads(Path(result.name).read_bytes())


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def _run_logged(action, log):
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(OMP_NUM_THREADS="1", NORMSTACK_SHARE_GPU="1")
    torch.set_num_threads(1)
    action()


def _command(arguments, before):
    from normstack.launch.cli import main

    if before:
        before()
    sys.argv = ["normstack", *arguments]
    main()


def _launch(ranks, work):
    from normstack.configs.loader import load_config
    from normstack.launch.ranks import run_ranks

    run_ranks(load_config("demo", ["launch.timeout=120"]), ranks, work)


def _work(function, arguments, result_file, _config, world):
    result = function(world, *arguments)
    if world.is_leader:
        Path(result_file).write_bytes(pickle.dumps(result))
    return 0
