"""A command's output folder, which appears whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from normstack.configs.durable import sync_path
from normstack.configs.errors import InputError, RunError


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Gives a draft beside `out`, which takes that name if the block ends well."""
    final = out.expanduser().resolve()
    draft = final.parent / f".{final.name}.unfinished-{uuid.uuid4().hex[:8]}"
    try:
        if final.exists() and (not final.is_dir() or any(final.iterdir())):
            raise InputError(f"--out: {out} exists and is not an empty folder. Choose another, or delete it.")
        if final == Path.cwd() or final.is_mount():
            raise InputError(f"--out: {out} cannot be replaced by a finished folder. Name one inside it.")
        draft.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}.") from None
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            sync_path(path)
        draft.rename(final)  # fails if the folder has gained a file meanwhile
        sync_path(final.parent)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {out}: {error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
