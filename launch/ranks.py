"""Runs a job's work on each rank: under torchrun or srun, alone, or on local ranks started here."""

import os
import shutil
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NoReturn

from normstack.configs.errors import ExitStatus, InputError, RunError, SettingError
from normstack.configs.layout import plan_layout
from normstack.configs.messages import say_aside
from normstack.configs.schema import Config
from normstack.data_pipeline.workers import usable_cores
from normstack.launch.placement import Placement, external_placement
from normstack.launch.supervisor import supervise
from normstack.model.schemes import scheme_names
from normstack.training.stopping import listen_for_stop

if TYPE_CHECKING:
    from torch.distributed import Store

    from normstack.parallel.world import World

Work = Callable[[Config, "World"], ExitStatus]

# Ranks that import their libraries from a cold network disk arrive minutes apart.
SHORTEST_START_SECONDS = 300
# Per parameter, at the least: a bf16 copy and an fp32 gradient; a master and two moments.
WEIGHT_BYTES, OPTIMIZER_BYTES = 6, 12


def stated_ranks(config: Config) -> int | None:
    """The launcher's or the config's number of ranks. Otherwise it takes torch to count the GPUs."""
    return placement.size if (placement := external_placement()) else config.launch.procs


def count_ranks(config: Config) -> int:
    """How many ranks will run. Refuses a layout or a device that cannot serve, before any of them starts."""
    placement = external_placement()
    ranks = stated_ranks(config) or _gpus() or 1
    plan_layout(config, ranks)
    # srun may show each task its own GPU only, so there the count says nothing.
    needed = ranks if placement is None else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if 0 < _gpus() < needed and not os.environ.get("NORMSTACK_SHARE_GPU"):
        raise SettingError(
            "launch.procs",
            f"{needed} ranks need a GPU each, and this machine has {_gpus()}. To try a layout, "
            "set NORMSTACK_SHARE_GPU=1, or CUDA_VISIBLE_DEVICES= to run on the CPU.",
        )
    if config.train.kernels == "fused" and not _gpus() and not os.environ.get("TRITON_INTERPRET"):
        raise SettingError("train.kernels", "fused needs a GPU. Use train.kernels=auto.")
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if config.train.kernels != "plain" and _gpus() and not (has_compiler and has_headers):
        raise SettingError(
            "train.kernels",
            "Triton builds its launcher with a C compiler and Python's headers. Install gcc and python3-dev, "
            "or use train.kernels=plain.",
        )
    return ranks


def check_memory(config: Config, ranks: int) -> None:
    """Refuse a model whose blocks' training state alone exceeds a rank's memory."""
    import torch

    on_device = WEIGHT_BYTES + (0 if config.parallel.offload and _gpus() else OPTIMIZER_BYTES)
    needed = config.model.layers * config.model.block_weights * on_device / ranks
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = torch.cuda.get_device_properties(0).total_memory if _gpus() else host
    if needed > room:
        raise SettingError(
            "model.layers",
            f"on {ranks} rank(s) this model needs over {needed / 2**30:,.0f} GiB on each, and the "
            f"{'GPU' if _gpus() else 'machine'} has {room / 2**30:,.0f} GiB. "
            "Use more ranks or a smaller model; `normstack plan` shows what fits.",
        )


def run_ranks(config: Config, ranks: int, work: Work) -> NoReturn:
    """`work` must be a module's top-level function. This process exits with its status."""
    listen_for_stop()
    if placement := external_placement():
        _be_rank(config, placement, config.run.dir, work)
    if ranks == 1:
        _be_rank(config, Placement("local", 0, 1, 0), config.run.dir, work)
    if not _gpus():
        import normstack.parallel.libraries  # noqa: F401  (once, for all the forked ranks)
    with TemporaryDirectory(prefix="normstack-") as folder:
        jobs = [(config, Placement("local", rank, ranks, rank), Path(folder), work) for rank in range(ranks)]
        status = supervise(_be_rank, jobs, start_method="spawn" if _gpus() else "fork")
    sys.exit(status)


def _gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _be_rank(config: Config, placement: Placement, folder: Path, work: Work) -> NoReturn:
    listen_for_stop()
    warnings.filterwarnings("ignore", module=r"(torch|deepspeed|megatron)\b")
    warnings.filterwarnings("ignore", category=FutureWarning)
    import torch

    from normstack.launch.rendezvous import open_store
    from normstack.parallel.world import join_world

    rank, size = placement.rank, placement.size
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(placement.local_rank))
    if placement.launcher == "local" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores()) // size))
    store = None
    try:
        scheme_names(config.plugins)
        store = open_store(placement, folder, max(config.launch.timeout, SHORTEST_START_SECONDS))
        world = join_world(store, rank, size, config.launch.timeout)
        status = work(config, world)
        _leave_together(world)
    except Exception as error:
        status = _report(error, store, rank)
    try:
        sys.stdout.flush()
    finally:
        os._exit(status)  # gloo's threads sometimes abort an orderly shutdown of the interpreter


def _leave_together(world: "World") -> None:
    """A launcher may kill the others when one rank exits non-zero, so all finish their output first."""
    sys.stdout.flush()
    world.sum([0])


def _report(error: Exception, store: "Store | None", rank: int) -> ExitStatus:
    """Only the job's first failure is shown. The other ranks fail because of it, and take its status."""
    status = ExitStatus.BAD_INPUT if isinstance(error, InputError) else ExitStatus.CRASHED
    if store is not None:
        with suppress(RuntimeError):  # the store's host may be gone
            first_rank, first_status = store.compare_set("failure", "", f"{rank} {status:d}").split()
            if int(first_rank) != rank:
                time.sleep(1)  # leaving first would get that rank killed in mid-sentence
                return ExitStatus(int(first_status))
    if isinstance(error, InputError | RunError):
        say_aside(f"error: {error}")
    else:
        say_aside(f"rank {rank} crashed:\n{traceback.format_exc().rstrip()}")
    return status
