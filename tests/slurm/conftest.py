import tempfile
from pathlib import Path

import pytest

from tests.slurm.cluster import Cluster, why_unavailable


@pytest.fixture(scope="session")
def cluster():
    if reason := why_unavailable():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, Cluster(Path(folder)) as running:
        yield running
