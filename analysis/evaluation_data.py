"""Which tokens an evaluation scores. Imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from normstack.analysis.saved_run import SavedRun
from normstack.configs.errors import InputError, SettingError
from normstack.configs.schema import DataConfig, SourceConfig
from normstack.data_pipeline.corpus import Source, open_corpus
from normstack.data_pipeline.manifest import Split
from normstack.data_pipeline.token_files import TokenStream


@dataclass(frozen=True)
class Passage:
    """One source's split, cut into sequences: all of them, or an evenly spaced choice."""

    name: str
    weight: float
    stream: TokenStream
    text_bytes: int | None
    """Of the whole split."""
    vocab_size: int
    seq_len: int
    starts: list[int]

    @property
    def tokens(self) -> int:
        return sum(map(self._length, self.starts))

    def batches(self, size: int, padding: int) -> Iterator[np.ndarray]:
        """[sequences, length + 1]. The split's first token follows its last, which ends a document."""
        for first in range(0, len(self.starts), size):
            starts = self.starts[first : first + size]
            batch = np.full((len(starts), self._length(starts[0]) + 1), padding, np.int64)
            for row, start in zip(batch, starts, strict=True):
                tokens = self.stream.read(start - 1, self._length(start) + 1)
                if tokens.min() < 0 or tokens.max() >= self.vocab_size:
                    raise InputError(
                        f"{self.name} holds token ids outside the model's vocabulary of {self.vocab_size:,}. "
                        "It is damaged, or comes from another tokenizer."
                    )
                row[: len(tokens)] = tokens
            yield batch

    def _length(self, start: int) -> int:
        return min(self.seq_len, self.stream.tokens - start)


def open_passages(
    run: SavedRun, paths: Sequence[str], split: Split, seq_len: int, most_tokens: int
) -> list[Passage]:
    """Of the data at `paths`, or else the run's own. `most_tokens` counts for each; 0 sets no limit."""
    if not all(map(str.strip, paths)):
        raise InputError("--data: is empty. Name a prepared folder.")
    configs = [SourceConfig(path=path) for path in paths] or run.data.sources
    if not configs:
        raise InputError(f"{run.folder} has no data of its own. Name a prepared folder with --data.")
    sources = [_open_source(run, config) for config in configs]
    passages = []
    for source in sources:
        stream = source.streams[split]
        sequences = -(-stream.tokens // seq_len)
        chosen = min(sequences, max(1, most_tokens // seq_len)) if most_tokens else sequences
        starts = [number * sequences // chosen * seq_len for number in range(chosen)]
        # A pair inside a prepared folder may be only a part of the split that the manifest describes.
        record = source.manifest and source.manifest.splits[split]
        text_bytes = record.bytes if record and record.tokens == stream.tokens else None
        if starts:
            weight = float(source.weight)
            passages.append(Passage(source.name, weight, stream, text_bytes, run.vocab_size, seq_len, starts))
    if not passages:
        names = ", ".join(source.name for source in sources)
        raise InputError(f"There is no {split} split in {names}. Pass --split train, or other --data.")
    return passages


def _open_source(run: SavedRun, config: SourceConfig) -> Source:
    try:
        corpus = open_corpus(DataConfig(sources=[config], seq_len=1))
    except SettingError as error:
        if error.key != "data.vocab_size":
            raise InputError(f"{error.problem} Name the data with --data.") from None
        # A bare Megatron pair, which says nothing about its tokenizer.
        corpus = open_corpus(DataConfig(sources=[config], seq_len=1, vocab_size=run.vocab_size))
    if len({corpus.tokenizer_sha256, run.tokenizer_sha256} - {None}) > 1:
        raise InputError(
            f"{config.path} was prepared with another tokenizer than the run's. "
            f"Prepare it with `--tokenizer {run.folder}`."
        )
    return corpus.sources[0]
