"""torchrun on one node of a Slurm job, made to wait for a save and to show its ranks' exit status."""

import os
import signal
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import FrameType

import psutil  # type: ignore[import-untyped, unused-ignore]
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from normstack.configs.errors import ExitStatus
from normstack.configs.loader import load_config
from normstack.configs.messages import say_aside
from normstack.launch.ranks import SHORTEST_START_SECONDS
from normstack.launch.rendezvous import meet_through_note
from normstack.launch.slurm import NORMSTACK
from normstack.training.stopping import SIGNALS


def run_torchrun(config_file: Path, ranks: int) -> int:
    config = load_config(str(config_file))
    node, nodes = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    limit = timedelta(seconds=max(config.launch.timeout, SHORTEST_START_SECONDS))
    store = meet_through_note(node, nodes, config.run.dir, limit)  # torchrun shares its server
    options = [
        f"--nnodes={nodes}",
        f"--node-rank={node}",
        f"--nproc-per-node={ranks}",
        f"--master-addr={store.host}",
        f"--master-port={store.port}",
        # 30 s after a signal that it handles, torchrun kills the ranks, even in the middle of a save.
        "--signals-to-handle=SIGHUP,SIGQUIT",
        "--no-python",
    ]
    program, *arguments = (*NORMSTACK, "train", str(config_file))
    for number in SIGNALS:
        signal.signal(number, _pass_on_stop)
    try:
        # torchrun reads the arguments as templates.
        torchrun.main([*options, program, *(argument.replace("$", "$$") for argument in arguments)])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            return failure.exitcode
        say_aside(f"error: rank {rank} was killed by {failure.signal_name()}.")
        return ExitStatus.CRASHED
    return ExitStatus.FINISHED


def _pass_on_stop(_number: int, _frame: FrameType | None) -> None:
    if not (ranks := psutil.Process().children()):
        os._exit(ExitStatus.STOPPED)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(signal.SIGUSR1)
