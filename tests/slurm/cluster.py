"""A real two-node Slurm in namespaces of its own, which end with the process that started them."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

NODES = {"node1": "127.0.0.11", "node2": "127.0.0.12"}
GPUS = 8
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
NAMESPACES = ("--net", "--mount", "--uts", "--pid")
DEADLINE_SECONDS = 900

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=head(127.0.0.10)
SlurmUser=root
SlurmdUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={folder}/hide_gpus
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
KillWait=60
MessageTimeout=60
MinJobAge=3600
NodeName=node1 NodeAddr=127.0.0.11 Port=17001 CPUs=64 RealMemory=256000 Gres=gpu:{gpus}
NodeName=node2 NodeAddr=127.0.0.12 Port=17002 CPUs=64 RealMemory=256000 Gres=gpu:{gpus}
PartitionName=main Nodes=ALL Default=YES State=UP
"""

# Process 1 of the namespace: when its input closes it leaves, and the kernel kills all the others.
BOOT = f"""\
set -e
ip link set lo up
for address in 127.0.0.10 {" ".join(NODES.values())}; do ip address add $address/8 dev lo; done
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs gpus
for gpu in $(seq 0 {GPUS - 1}); do mknod gpus/gpu$gpu c 1 3; done
hostname head
munged --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket --pid-file=$PWD/munge.pid \\
    --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld
for node in {" ".join(NODES)}; do unshare --uts sh -c "hostname $node && slurmd -N $node"; done
echo booted
read -r || true
"""


def why_unavailable():
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        return f"Slurm is not installed (no {', '.join(missing)}); see docs/slurm.md"
    if os.geteuid():
        return "starting a Slurm cluster needs root"
    trial = subprocess.run(["unshare", *NAMESPACES, "--fork", "--mount-proc", "true"], capture_output=True)
    return f"starting a Slurm cluster needs namespaces: {trial.stderr.decode()}" if trial.returncode else None


def wait_until(condition, explain=str):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{explain()}"
        time.sleep(0.3)
    return result


class Cluster:
    """`folder` needs a short path, as it holds sockets."""

    def __init__(self, folder):
        self.folder = folder
        inherited = {k: v for k, v in os.environ.items() if not re.match("SLURM|SBATCH|SQUEUE|SRUN", k)}
        self.environment = inherited | {
            "PATH": PATH,
            "SLURM_CONF": str(folder / "slurm.conf"),
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(folder / "tmp"),
        }

    def __enter__(self):
        self._write_files()
        with (self.folder / "boot.log").open("w") as log:
            self._namespaces = subprocess.Popen(
                ["unshare", *NAMESPACES, "--kill-child", "--mount-proc", "bash", "-c", BOOT],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        try:
            assert self._namespaces.stdout.readline() == b"booted\n", self.logs()
            wait_until(lambda: self.output("sinfo", "-hN", "-o%t").split() == ["idle"] * 2, self.logs)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._namespaces.communicate(timeout=DEADLINE_SECONDS)

    def _write_files(self):
        folder = self.folder
        for name in ("state", "gpus", "tmp"):
            (folder / name).mkdir()
        hosts = {"localhost": "127.0.0.1", "head": "127.0.0.10", **NODES}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, gpus=GPUS))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpus/gpu[0-{GPUS - 1}]\n")
        # The cluster's GPUs are dummies, so its tasks must not find real ones under their numbers.
        (folder / "hide_gpus").touch(mode=0o700)
        (folder / "hide_gpus").write_text("#!/bin/sh\necho export CUDA_VISIBLE_DEVICES=-1\n")
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def run(self, *command, cwd=None):
        """Run a command on the cluster's login node."""
        spaces = f"/proc/{self._namespaces.pid}/ns"
        enter = [f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--uts={spaces}/uts"]
        enter.append(f"--pid={spaces}/pid_for_children")
        return subprocess.run(
            ["nsenter", *enter, "env", f"--chdir={cwd or self.folder}", *map(str, command)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
        )

    def output(self, *command, cwd=None):
        done = self.run(*command, cwd=cwd)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def job(self, job_id):
        """The one-word fields of `scontrol show job`."""
        return dict(re.findall(r"(?<!\S)(\w+)=(\S*)", self.output("scontrol", "show", "job", job_id)))

    def logs(self):
        return "\n".join(f"{path.name}:\n{path.read_text()[-2000:]}" for path in self.folder.glob("*.log"))
