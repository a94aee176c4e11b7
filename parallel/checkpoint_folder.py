"""A checkpoint's folder: its manifest, its checksums and its atomic appearance. Imports no torch."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from normstack.configs.durable import sync_path, write_whole
from normstack.configs.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
MANIFEST_CHECKSUM = "manifest.sha256"
INDEX = "index.json"


class DamagedCheckpointError(InputError):
    def __str__(self) -> str:
        folder, problem = self.args
        return f"{folder} is damaged: {problem}."


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, oldest first. Unfinished and set-aside ones have other names."""
    found = {
        int(path.name[5:]): path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)
    }
    return dict(sorted(found.items()))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def commit(
    draft: Path, final: Path, about: Mapping[str, Any], files: Mapping[str, str], index: object
) -> None:
    """Describe the tensor files in `draft`, given with their checksums, and give the folder its name."""
    write_whole(draft / INDEX, json.dumps(index))
    manifest = {"format": FORMAT_VERSION, **about, "files": {**files, INDEX: checksum(draft / INDEX)}}
    write_whole(draft / MANIFEST, json.dumps(manifest, indent=1))
    write_whole(draft / MANIFEST_CHECKSUM, f"{checksum(draft / MANIFEST)}  {MANIFEST}\n")
    sync_path(draft)
    draft.rename(final)
    sync_path(final.parent)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        expected = (folder / MANIFEST_CHECKSUM).read_text(encoding="ascii", errors="replace")[:64]
    except OSError as error:
        raise DamagedCheckpointError(folder, f"{MANIFEST_CHECKSUM}: {error.strerror}") from error
    check_files(folder, [(MANIFEST, expected)])
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] > FORMAT_VERSION:
        raise InputError(
            f"{folder}: has format {manifest['format']}, from a newer normstack. Upgrade normstack."
        )
    return manifest


def check_files(folder: Path, checksums: Iterable[tuple[str, str]]) -> None:
    for name, expected in checksums:
        try:
            found = checksum(folder / name)
        except OSError as error:
            raise DamagedCheckpointError(folder, f"{name}: {error.strerror}") from error
        if found != expected:
            raise DamagedCheckpointError(folder, f"{name} does not match its checksum")
