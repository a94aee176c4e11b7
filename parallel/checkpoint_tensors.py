"""A checkpoint's tensors: boxes of the whole model's named tensors, in one safetensors file per rank."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from normstack.configs.durable import sync_path
from normstack.configs.errors import InputError
from normstack.parallel.checkpoint_folder import INDEX, checksum
from normstack.parallel.layers import Piece, Weighted


class WrittenFile(NamedTuple):
    name: str
    checksum: str
    pieces: list[Piece]


def write_pieces(folder: Path, rank: int, pieces: Mapping[Piece, Mapping[str, Tensor]]) -> WrittenFile:
    path = folder / f"rank-{rank}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {f"{p.name}/{kind}": value for p, values in pieces.items() for kind, value in values.items()}, path
    )
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask and lets only the owner read
    sync_path(path)
    return WrittenFile(path.name, checksum(path), list(pieces))


def build_index(files: Iterable[WrittenFile]) -> dict[str, Any]:
    index: dict[str, Any] = {}
    for file in files:
        for piece in file.pieces:
            entry = index.setdefault(piece.name, {"shape": piece.whole_shape, "boxes": []})
            entry["boxes"].append({"file": file.name, "start": piece.start, "shape": piece.shape})
    return index


class TensorReader:
    """Reads any box of any tensor, whatever boxes it was saved in. Opens only the files that it needs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = json.loads((folder / INDEX).read_bytes())
        self._files: dict[str, Any] = {}

    def value_of(self, module: Weighted, kind: str) -> Tensor:
        value = torch.zeros(module.shape)
        for piece in module.pieces:
            self._read(piece, kind, piece.of_local(value))
        return value

    def whole(self, name: str, kind: str) -> Tensor:
        shape = tuple(self.index[name]["shape"])
        value = torch.empty(shape)
        self._read(Piece(name, shape, (0,) * len(shape), shape), kind, value)
        return value

    def _read(self, piece: Piece, kind: str, target: Tensor) -> None:
        entry = self.index.get(piece.name)
        if entry is None or tuple(entry["shape"]) != piece.whole_shape:
            raise InputError(f"{self.folder}: holds no {piece.name} of shape {list(piece.whole_shape)}.")
        file_of = {torch.Size(box["start"]): box["file"] for box in entry["boxes"]}
        saved = [_chunk(box["start"], box["shape"]) for box in entry["boxes"]]
        whole = TensorStorageMetadata(TensorProperties(), torch.Size(piece.whole_shape), saved)
        reads = create_read_items_for_chunk_list(piece.name, whole, [_chunk(piece.start, piece.shape)])
        if sum(math.prod(read.lengths) for read in reads) != target.numel():
            raise InputError(f"{self.folder}: holds only part of {piece.name}.")
        for read in reads:
            assert read.storage_index.offset is not None
            source = self._open(file_of[read.storage_index.offset]).get_slice(f"{piece.name}/{kind}")
            target[_box(read.dest_offsets, read.lengths)] = source[_box(read.storage_offsets, read.lengths)]

    def _open(self, name: str) -> Any:
        if name not in self._files:
            self._files[name] = safe_open(self.folder / name, framework="pt")
        return self._files[name]


def _chunk(start: Iterable[int], shape: Iterable[int]) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(list(start)), torch.Size(list(shape)))


def _box(start: torch.Size, shape: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))
