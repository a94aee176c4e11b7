import os
import tempfile

import pytest

# Read when transformers is imported. Otherwise each export that a test loads leaves its code at home.
_modules = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _modules.name


@pytest.fixture
def save(tmp_path, tiny_corpus):
    """Makes a run's folder without training."""
    from tests.portability.helpers import save_run

    return lambda name="run", **settings: save_run(tmp_path / name, tiny_corpus, **settings)


@pytest.fixture
def plugin(tmp_path):
    """Writes a plug-in's file, and forgets its schemes afterwards."""
    from normstack.model.schemes import BUILT_IN
    from normstack.model.schemes.base import REGISTRY

    def write(source):
        path = tmp_path / "my-scheme.py"
        path.write_text(source)
        return str(path)

    before = {*REGISTRY, *BUILT_IN}
    yield write
    for name in set(REGISTRY) - before:
        del REGISTRY[name]
