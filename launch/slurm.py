"""Writing a batch script, and calling Slurm's commands. Knows nothing about training."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from normstack.configs.errors import InputError, RunError
from normstack.configs.slurm import SlurmConfig

SCRIPT_NAME, LOG_NAME = "job.sbatch", "job.log"
# -P keeps the working folder, which may hold another normstack, off the import path.
NORMSTACK = (sys.executable, "-P", "-m", "normstack")


def batch_script(slurm: SlurmConfig, name: str, command: Sequence[str], flags: Sequence[str] = ()) -> str:
    """A script that runs `command` in today's working folder. `flags` add to the options, or replace them."""
    options = {
        "job-name": re.sub(r"[^\w.+-]+", "_", name)[:100],
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.ranks_per_node // slurm.ranks_per_task,
        "cpus-per-task": slurm.task_cpus,
        "gpus-per-node": slurm.gpus_per_node,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "signal": f"B:USR1@{slurm.warning}",
        "open-mode": "append",
    }
    own_flags = [f"--{option}={value}" for option, value in options.items() if value]
    lines = [
        "#!/bin/bash",
        *map(_directive, [*own_flags, "--requeue", *slurm.flags, *flags]),
        "set -e",
        "trap '' USR1  # until the last line, there is nothing to save",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *slurm.setup,
        f"exec {shlex.join(command)}",
    ]
    return "\n".join(lines) + "\n"


def submit_script(script: str, folder: Path, log: str = LOG_NAME) -> str:
    """Queue the script and return the job's id. `folder` gets the script and `log`, an sbatch pattern."""
    path = folder / SCRIPT_NAME
    path.write_text(script, encoding="utf-8", errors="surrogateescape")
    try:
        # An argument, because a directive cannot hold every path.
        answer = call_slurm("sbatch", "--parsable", f"--output={_literal_pattern(folder)}/{log}", str(path))
    except RunError as error:
        raise InputError(f"{error}\nNothing was queued. --dry-run shows the script.") from error
    return answer.splitlines()[-1].partition(";")[0]


def call_slurm(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
    except FileNotFoundError:
        raise RunError(f"{command[0]} is not on the PATH. This needs a machine of a Slurm cluster.") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed:\n{done.stderr.strip()}")
    sys.stderr.write(done.stderr)
    return done.stdout.strip()


def _directive(flag: str) -> str:
    """sbatch reads these lines itself: it expands nothing, but has quotes, backslashes and comments."""
    option, equals, value = flag.partition("=")
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {option}{equals}{value}"


def _literal_pattern(path: Path) -> str:
    """Slurm expands % in a log's path, unless the path holds a backslash; then it unescapes those instead."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
