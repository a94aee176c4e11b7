"""One machine's share of the output, written so that it can be continued after a kill or a repair."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import BaseModel

from normstack.configs.durable import replacing, sync, write_whole
from normstack.configs.errors import InputError
from normstack.data_pipeline.encoding import Encoded, Position
from normstack.data_pipeline.inputs import InputFile, running_stamps
from normstack.data_pipeline.manifest import SPLITS, Counts, Split
from normstack.data_pipeline.token_files import LENGTH_TYPE, write_index

SAVE_SECONDS = 2.0
STATE_SUFFIX = ".state"


class Mark(BaseModel, frozen=True):
    """A point that the output can be cut back to."""

    position: Position = Position()
    stamp: str = ""
    """Of the input files read up to here."""
    counts: dict[Split, Counts] = {split: Counts() for split in SPLITS}
    skipped: dict[str, int] = {}


class PartState(BaseModel, frozen=True):
    latest: Mark = Mark()
    between_files: Mark = Mark()
    """Where to go on from if the file being read is replaced."""
    is_finished: bool = False


class Part:
    """Until `publish`, its files have names that no reader takes for a Megatron pair."""

    def __init__(self, folder: Path, tag: str, files: Sequence[InputFile]) -> None:
        self.files = files
        self._folder, self._tag = folder, tag
        self._stamps = running_stamps(files)
        self._state_file = folder / f"part{tag}{STATE_SUFFIX}"
        is_begun = self._state_file.exists()
        self.state = PartState.model_validate_json(self._state_file.read_bytes()) if is_begun else PartState()

    @property
    def is_stale(self) -> bool:
        """Whether a file has changed since it was read."""
        return not self._holds(self.state.latest)

    def drop_stale_work(self) -> None:
        mark = self.state.between_files if self._holds(self.state.between_files) else Mark()
        self.state = PartState(latest=mark, between_files=mark)
        self.save()

    def save(self) -> None:
        write_whole(self._state_file, self.state.model_dump_json().encode())

    def write(self, results: Iterable[Encoded], dtype: np.dtype) -> Iterator[Position]:
        """Append the results to what was saved, and yield the position after each."""
        with ExitStack() as stack:
            tokens, lengths = {}, {}
            for split, counts in self.state.latest.counts.items():
                tokens[split] = stack.enter_context(self._path(split, "tokens").open("ab"))
                lengths[split] = stack.enter_context(self._path(split, "lengths").open("ab"))
                self._cut_back(tokens[split], counts.tokens * dtype.itemsize)
                self._cut_back(lengths[split], counts.documents * LENGTH_TYPE.itemsize)
            saved_at = time.monotonic()
            for encoded in results:
                for split in SPLITS:
                    tokens[split].write(encoded.splits[split].tokens)
                    lengths[split].write(encoded.splits[split].lengths)
                self._advance(encoded, dtype.itemsize)
                if time.monotonic() - saved_at >= SAVE_SECONDS or encoded.end.file == len(self.files):
                    for file in (*tokens.values(), *lengths.values()):
                        sync(file)
                    self.save()
                    saved_at = time.monotonic()
                yield encoded.end
        for split in SPLITS:
            with replacing(self._path(split, "index")) as index:
                write_index(index, self._path(split, "lengths"), dtype)
        self.state = self.state.model_copy(update={"is_finished": True})
        self.save()

    def publish(self, split: Split, out: Path) -> str:
        """Move a pair to its place, unless an interrupted run has, and give its prefix."""
        prefix = split + self._tag
        for kind, suffix in (("tokens", ".bin"), ("index", ".idx")):
            source, target = self._path(split, kind), out / (prefix + suffix)
            if source.exists() or not target.exists():
                source.replace(target)
        return prefix

    def _advance(self, encoded: Encoded, token_bytes: int) -> None:
        before = self.state.latest
        mark = Mark(
            position=encoded.end,
            stamp=self._stamp(encoded.end),
            counts={s: before.counts[s].followed_by(encoded.splits[s].counts, token_bytes) for s in SPLITS},
            skipped=Counter(before.skipped) + encoded.skipped,
        )
        between_files = self.state.between_files if encoded.end.blocks else mark
        self.state = PartState(latest=mark, between_files=between_files)

    def _stamp(self, position: Position) -> str:
        return self._stamps[position.file + bool(position.blocks)]

    def _holds(self, mark: Mark) -> bool:
        return mark.stamp == self._stamp(mark.position)

    def _path(self, split: Split, kind: str) -> Path:
        return self._folder / f"{split}{self._tag}.{kind}"

    def _cut_back(self, file: BinaryIO, size: int) -> None:
        """Drop what was written after the last save."""
        if file.tell() < size:
            raise InputError(f"{file.name} has lost data. Delete {self._folder.parent} to start again.")
        file.truncate(size)
