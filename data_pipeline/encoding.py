"""The jobs that workers get, and the job of turning them into tokens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from normstack.data_pipeline.documents import read_documents
from normstack.data_pipeline.inputs import InputFile
from normstack.data_pipeline.manifest import SPLITS, Counts, Recipe, Split, checksum
from normstack.data_pipeline.readers import BLOCK_BYTES, Block, read_blocks
from normstack.data_pipeline.token_files import LENGTH_TYPE
from normstack.data_pipeline.tokenizer import Tokenizer, load_tokenizer


class Position(NamedTuple):
    """After so many whole files, and so many blocks of the next."""

    file: int = 0
    blocks: int = 0
    disk_bytes: int = 0


class Job(NamedTuple):
    blocks: list[Block]
    end: Position


def read_jobs(files: Sequence[InputFile], field: str, start: Position) -> Iterator[Job]:
    """Jobs of about one size, whether the files are many and tiny or one and huge."""
    blocks: list[Block] = []
    size = 0
    earlier_bytes = sum(file.size for file in files[: start.file])
    for number, file in enumerate(files[start.file :], start.file):
        done = start.blocks if number == start.file else 0
        is_cut = bool(done)
        for count, block in enumerate(islice(read_blocks(file, field), done, None), done + 1):
            blocks.append(block)
            size += block.size
            if size >= BLOCK_BYTES:
                yield Job(blocks, Position(number, count, earlier_bytes + block.position))
                blocks, size, is_cut = [], 0, True
        earlier_bytes += file.size
        if is_cut:  # A job that ends with the file lets a run go back to just here.
            yield Job(blocks, Position(number + 1, 0, earlier_bytes))
            blocks, size = [], 0
    yield Job(blocks, Position(len(files), 0, earlier_bytes))


class EncodedSplit(NamedTuple):
    tokens: bytes
    lengths: bytes
    counts: Counts


class Encoded(NamedTuple):
    splits: dict[Split, EncodedSplit]
    skipped: Counter[str]
    end: Position


@dataclass(frozen=True)
class Encoder:
    recipe: Recipe
    tokenizer_folder: Path

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_folder)

    def __call__(self, job: Job) -> Encoded:
        skipped: Counter[str] = Counter()
        tokenizer = self._tokenizer
        eos = tokenizer.pack([tokenizer.eos_id])
        packed: dict[Split, list[bytes]] = {split: [] for split in SPLITS}
        text_bytes: Counter[Split] = Counter()
        for document in read_documents(job.blocks, self.recipe, skipped):
            packed[document.split].append(tokenizer.encode_packed(document.text) + eos)
            text_bytes[document.split] += document.size
        splits = {split: _join(packed[split], text_bytes[split], len(eos)) for split in SPLITS}
        return Encoded(splits, skipped, job.end)


def _join(documents: list[bytes], text_bytes: int, token_bytes: int) -> EncodedSplit:
    tokens = b"".join(documents)
    lengths = np.array([len(document) // token_bytes for document in documents], LENGTH_TYPE)
    counts = Counts(
        documents=len(documents),
        bytes=text_bytes,
        tokens=len(tokens) // token_bytes,
        checksum=checksum(tokens),
    )
    return EncodedSplit(tokens, lengths.tobytes(), counts)
