import pytest

from tests.commands import run

PLUGIN = """\
from normstack.model.schemes.base import register
from normstack.model.schemes.pre import PreNorm


@register("bursting")
class Bursting(PreNorm):
    def block(self, ops, index, streams):
        return (super().block(ops, index, streams)[0] * float("inf"),)
"""
SWEEP = """\
extends: {base}
plugins: bursting.py
model: {{layers: 2}}
train: {{steps: 6, micro_batch: 6, peak_tflops: 1}}
sweep:
  vary:
    - {{model.scheme: learned, optim.lr: [1e-6, 0.03], run.seed: [0, 1]}}
    - {{model.scheme: bursting, optim.lr: 0.03}}
"""


@pytest.fixture(scope="session")
def swept(tiny_config, tmp_path_factory):
    """The arguments of a sweep that has been run, its folder and its output."""
    folder = tmp_path_factory.mktemp("lab")
    (folder / "bursting.py").write_text(PLUGIN)
    (folder / "sweep.yaml").write_text(SWEEP.format(base=tiny_config))
    arguments = ["sweep", folder / "sweep.yaml", f"run.dir={folder / 'runs'}", "--jobs", 2]
    return arguments, folder / "runs", run(*arguments)
