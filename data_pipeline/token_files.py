"""Megatron's `.bin`/`.idx` pair. Megatron's own classes import torch and keep an index in memory."""

import os
import shutil
import struct
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from normstack.configs.errors import InputError

MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document boundaries
TYPE_CODES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LENGTH_TYPE, OFFSET_TYPE = np.dtype("<i4"), np.dtype("<i8")
INDEX_STEP = 2**18


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


def write_index(index: BinaryIO, lengths_file: Path, dtype: np.dtype) -> None:
    """Write the `.idx` of documents whose lengths in tokens are in a flat file of `LENGTH_TYPE`."""
    documents = lengths_file.stat().st_size // LENGTH_TYPE.itemsize
    code = next(code for code, name in TYPE_CODES.items() if dtype == name)
    index.write(HEADER.pack(MAGIC, 1, code, documents, documents + 1))
    with lengths_file.open("rb") as lengths:
        shutil.copyfileobj(lengths, index)
        lengths.seek(0)
        offset = 0
        while chunk := lengths.read(INDEX_STEP * LENGTH_TYPE.itemsize):
            sizes = np.frombuffer(chunk, LENGTH_TYPE).astype(OFFSET_TYPE) * dtype.itemsize
            index.write((offset + sizes.cumsum() - sizes).tobytes())
            offset += int(sizes.sum())
    for first in range(0, documents + 1, INDEX_STEP):
        index.write(np.arange(first, min(first + INDEX_STEP, documents + 1), dtype=OFFSET_TYPE).tobytes())


@dataclass(frozen=True, eq=False)
class TokenFile:
    path: Path
    dtype: np.dtype
    tokens: int

    @classmethod
    def open(cls, prefix: Path) -> Self:
        """Check that a pair belongs together, from the index's header and last entry alone."""
        data, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        try:
            dtype, expected_size = _read_index(index)
            with data.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or prefix}: {error.strerror}.") from None
        if size != expected_size:
            raise InputError(
                f"{data} has {size:,} bytes, but {index.name} describes {expected_size:,}. "
                "Copy or prepare the pair again."
            )
        return cls(data, dtype, size // dtype.itemsize)

    def read(self, start: int, count: int) -> np.ndarray:
        width = self.dtype.itemsize
        data = os.pread(_descriptor(self).number, count * width, start * width)
        if len(data) != count * width:
            raise InputError(f"{self.path} has shrunk since it was opened. Restore the file.")
        return np.frombuffer(data, self.dtype)


def _read_index(index: Path) -> tuple[np.dtype, int]:
    """The type of the tokens, and the size that the `.bin` must have."""
    with index.open("rb") as file:
        header = file.read(HEADER.size)
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise InputError(f"{index} is not a Megatron index.")
        _, version, code, sequences, boundaries = HEADER.unpack(header)
        if version != 1 or code not in TYPE_CODES:
            raise InputError(
                f"{index} has version {version} and type code {code}. "
                "Only version 1 with integer tokens can be read."
            )
        lengths_end = HEADER.size + sequences * LENGTH_TYPE.itemsize
        offsets_end = lengths_end + sequences * OFFSET_TYPE.itemsize
        if file.seek(0, os.SEEK_END) < offsets_end + boundaries * OFFSET_TYPE.itemsize:
            raise InputError(f"{index} is cut short. Copy or prepare the pair again.")
        dtype = np.dtype(TYPE_CODES[code])
        if not sequences:
            return dtype, 0
        last_length, last_offset = (
            int(np.frombuffer(os.pread(file.fileno(), kind.itemsize, end - kind.itemsize), kind)[0])
            for kind, end in ((LENGTH_TYPE, lengths_end), (OFFSET_TYPE, offsets_end))
        )
        return dtype, last_offset + last_length * dtype.itemsize


class _Descriptor:
    """An open file that closes once neither the cache nor a reading thread holds it."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


@lru_cache(maxsize=200)  # A blend may have more files than a process may keep open.
def _descriptor(file: TokenFile) -> _Descriptor:
    return _Descriptor(file.path)


class TokenStream:
    """The tokens of several files, end to end."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files = files
        self._starts = [0, *accumulate(file.tokens for file in files)]
        self.tokens = self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` tokens from `start`, wrapping round at the end."""
        pieces = list(self._pieces(start, count))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _pieces(self, start: int, count: int) -> Iterator[np.ndarray]:
        while count:
            start %= self.tokens
            number = bisect_right(self._starts, start) - 1
            taken = min(count, self._starts[number + 1] - start)
            yield self.files[number].read(start - self._starts[number], taken)
            start += taken
            count -= taken
