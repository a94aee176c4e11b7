"""A tiny run on the test cluster, with a plug-in through which a test holds its ranks at a chosen step."""

import json
import re

from tests.slurm.cluster import wait_until

STEPS = 8
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

PLUGIN = """\
import os, signal, time
from pathlib import Path

run, marks = Path({run!r}), Path({marks!r})
attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
if "SLURM_STEP_ID" in os.environ:
    exec({on_load!r})

from normstack.model.schemes.base import register
from normstack.model.schemes.pre import PreNorm
from normstack.training.stopping import stop_requested


@register("held")
class Held(PreNorm):
    def block(self, ops, index, streams):
        metrics = run / "metrics.jsonl"
        step = 1 + (metrics.read_text().count("\\n") if metrics.exists() else 0)
        if step == {holds!r}.get(attempt) and not stop_requested():
            (marks / f"held-{{attempt}}-{{os.environ['RANK']}}-{{os.getpid()}}").touch()
            while not stop_requested():
                time.sleep(0.1)
            time.sleep({seconds_to_stop})
        return super().block(ops, index, streams)
"""


class TinyJob:
    def __init__(self, cluster, folder, corpus):
        self.cluster, self.folder, self.corpus = cluster, folder, corpus
        self.run, self.config, self.plugin = folder / "run", folder / "tiny.yaml", folder / "held.py"

    def configure(self, holds=None, seconds_to_stop=0, on_load="", **sections):
        """`holds` maps an attempt to the step in which its ranks wait for a request to stop."""
        values = {"holds": holds or {}, "seconds_to_stop": seconds_to_stop, "on_load": on_load}
        self.plugin.write_text(PLUGIN.format(run=str(self.run), marks=str(self.folder), **values))
        settings = {
            "plugins": str(self.plugin),
            "run": {"dir": str(self.run)},
            "model": {"scheme": "held", "layers": 2, "width": 16, "heads": 2},
            "data": {"sources": str(self.corpus), "seq_len": 16},
            "train": {"steps": STEPS, "global_batch": 4, "micro_batch": 4, "checkpoint_every": 5}
            | {"eval_every": 0, "diagnose_every": 0, "peak_tflops": 1},
        }
        self.config.write_text(json.dumps(settings | sections))

    def submit(self):
        answer = self.cluster.output("normstack", "submit", self.config, cwd=self.folder)
        self.id, log = re.fullmatch(r"Submitted job (\d+)\. Its log will be (.*)", answer, re.S).groups()
        self.log_file = self.folder / log

    def sbatch(self, *arguments):
        self.id = self.cluster.output("sbatch", "--parsable", *arguments, cwd=self.folder)
        self.log_file = self.folder / f"slurm-{self.id}.out"

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    @property
    def fields(self):
        return self.cluster.job(self.id)

    def wait_for(self, condition):
        def is_met():
            has_ended = self.fields["JobState"] in ENDED
            result = condition()
            assert result or not has_ended, f"the job ended early:\n{self.log}"
            return result

        return wait_until(is_met, lambda: self.log)

    def held_ranks(self, attempt, count):
        """The ranks' process ids on the cluster, once all of them are held."""
        self.wait_for(lambda: len(list(self.folder.glob(f"held-{attempt}-*"))) == count)
        return [mark.name.rpartition("-")[2] for mark in sorted(self.folder.glob(f"held-{attempt}-*"))]

    def expect_end(self, state, restarts, status=None):
        self.wait_for(lambda: self.fields["JobState"] in ENDED)
        fields = self.fields
        assert (fields["JobState"], int(fields["Restarts"])) == (state, restarts), self.log
        assert status is None or fields["ExitCode"] == f"{status}:0", self.log

    def set_time_limit(self, minutes):
        self.cluster.output("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def kill(self, name, pid):
        self.cluster.output("sh", "-c", f"kill -s {name} {pid}")

    def is_alive(self, pid):
        return self.cluster.run("grep", "-q", "^State:.[^Z]", f"/proc/{pid}/status").returncode == 0

    @property
    def record(self):
        return json.loads((self.run / "run.json").read_text())

    @property
    def history(self):
        return [(event["event"], event["step"]) for event in self.record["history"]]

    @property
    def logged_steps(self):
        return [json.loads(line)["step"] for line in (self.run / "metrics.jsonl").read_text().splitlines()]
