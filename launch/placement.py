"""Finds out whether torchrun or srun started this process, and as which rank."""

import os
from typing import Literal, NamedTuple


class Placement(NamedTuple):
    launcher: Literal["torchrun", "srun", "local"]
    rank: int
    size: int
    local_rank: int


def external_placement() -> Placement | None:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env and "MASTER_PORT" in env:
        return Placement("torchrun", int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    # A batch script's shell has SLURM_NTASKS too; only a job step has this. A lone task starts its own ranks.
    if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        return Placement("srun", int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]))
    return None
