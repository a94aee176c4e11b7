"""`builtin:stdlib`, a corpus that needs no download: the installed Python's own sources."""

import os
import sysconfig
from pathlib import Path

from filelock import FileLock

from normstack.configs.errors import InputError
from normstack.configs.messages import say_aside
from normstack.data_pipeline.inputs import InputFile, describe_file, paths_hash, running_stamps
from normstack.data_pipeline.manifest import MANIFEST_NAME

VOCAB_SIZE = 8192
HELD_OUT = 0.03
# Test suites are left out because only some installations have them.
LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


def stdlib_folder() -> Path:
    """The prepared folder, made on first use by whichever rank comes first."""
    files = _stdlib_files()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "normstack"
    folder = cache / f"stdlib-{paths_hash(files)[:8]}{running_stamps(files)[-1][:8]}"
    if (folder / MANIFEST_NAME).exists():
        return folder
    from normstack.data_pipeline.prepare import Options, prepare_folder  # Slow, and needed only once.

    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / MANIFEST_NAME).exists():
                say_aside(f"Preparing Python's standard library as a corpus, once, in {folder}")
                # One worker, as more would import the caller's main module again.
                options = Options(VOCAB_SIZE, held_out=HELD_OUT, skip_bad=True, workers=1)
                prepare_folder(files, folder, options, report=lambda _: None)
    except OSError as error:
        raise InputError(
            f"Cannot write to {cache}: {error.strerror}. Set XDG_CACHE_HOME to a folder with room."
        ) from None
    return folder


def _stdlib_files() -> list[InputFile]:
    paths = []
    for parent, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = set(folders) - LEFT_OUT
        paths += [Path(parent, name) for name in names if name.endswith(".py")]
    return [describe_file(path) for path in sorted(paths) if path.is_file()]
