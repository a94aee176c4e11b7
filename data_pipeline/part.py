"""One machine's share of the output, written so that it can be continued after a kill."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import BaseModel

from normstack.configs.errors import InputError
from normstack.data_pipeline.durable import replacing, sync, write_whole
from normstack.data_pipeline.encoding import Encoded, Position
from normstack.data_pipeline.manifest import SPLITS, Counts, Split
from normstack.data_pipeline.token_files import LENGTH_TYPE, write_index

SAVE_SECONDS = 2.0
STATE_SUFFIX = ".state"


class PartState(BaseModel, frozen=True):
    position: Position = Position()
    counts: dict[Split, Counts] = {split: Counts() for split in SPLITS}
    skipped: dict[str, int] = {}
    is_finished: bool = False

    def after(self, encoded: Encoded, token_bytes: int) -> "PartState":
        counts = {
            split: self.counts[split].followed_by(encoded.splits[split].counts, token_bytes)
            for split in SPLITS
        }
        return PartState(position=encoded.end, counts=counts, skipped=Counter(self.skipped) + encoded.skipped)


class Part:
    """Until `publish`, its files have names that no reader takes for a Megatron pair."""

    def __init__(self, folder: Path, number: int, parts: int) -> None:
        self._folder = folder
        self._tag = f"-{number:05}" if parts > 1 else ""
        self._state_file = folder / f"part{self._tag}{STATE_SUFFIX}"
        is_begun = self._state_file.exists()
        self.state = PartState.model_validate_json(self._state_file.read_bytes()) if is_begun else PartState()

    def save(self) -> None:
        write_whole(self._state_file, self.state.model_dump_json().encode())

    def write(self, results: Iterable[Encoded], dtype: np.dtype) -> Iterator[Position]:
        """Append the results to what was saved, and yield the position after each."""
        with ExitStack() as stack:
            files = {}
            for split, counts in self.state.counts.items():
                sizes = {
                    "tokens": counts.tokens * dtype.itemsize,
                    "lengths": counts.documents * LENGTH_TYPE.itemsize,
                }
                for kind, size in sizes.items():
                    files[split, kind] = stack.enter_context(self._path(split, kind).open("ab"))
                    self._rewind(files[split, kind], size)
            saved_at = time.monotonic()
            for encoded in results:
                for split in SPLITS:
                    files[split, "tokens"].write(encoded.splits[split].tokens)
                    files[split, "lengths"].write(encoded.splits[split].lengths)
                self.state = self.state.after(encoded, dtype.itemsize)
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    for file in files.values():
                        sync(file)
                    self.save()
                    saved_at = time.monotonic()
                yield self.state.position
            for file in files.values():
                sync(file)
        for split in SPLITS:
            with replacing(self._path(split, "index")) as index:
                write_index(index, self._path(split, "lengths"), dtype)
        self.state = self.state.model_copy(update={"is_finished": True})
        self.save()

    def publish(self, split: Split, out: Path) -> str:
        """Move a pair to its place, unless an interrupted run has, and give its prefix."""
        prefix = split + self._tag
        for kind, suffix in (("tokens", ".bin"), ("index", ".idx")):
            if not (target := out / (prefix + suffix)).exists():
                self._path(split, kind).replace(target)
        return prefix

    def _path(self, split: Split, kind: str) -> Path:
        return self._folder / f"{split}{self._tag}.{kind}"

    def _rewind(self, file: BinaryIO, size: int) -> None:
        """Drop what was written after the last save."""
        if file.tell() < size:
            raise InputError(f"{file.name} has lost data. Delete {self._folder.parent} to start again.")
        file.truncate(size)
