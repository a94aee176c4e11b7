import shutil

import pytest

from tests import commands


@pytest.fixture
def train(tiny_config, tmp_path):
    """Runs the tiny config in `tmp_path / name`, and returns what it printed."""

    def run(*settings, name="run", **options):
        return commands.run("train", tiny_config, f"run.dir={tmp_path / name}", *settings, **options)

    return run


@pytest.fixture(scope="session")
def unbroken(tiny_config, tmp_path_factory):
    """A finished run of the tiny config, with checkpoints at steps 4, 8 and 12. Read only."""
    run = tmp_path_factory.mktemp("unbroken")
    commands.run("train", tiny_config, f"run.dir={run}")
    return run


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of that run, where `train` looks for it."""
    return shutil.copytree(unbroken, tmp_path / "run")
