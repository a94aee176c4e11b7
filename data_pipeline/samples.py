"""Training and validation sequences by global index."""

import numpy as np

from normstack.configs.errors import InputError
from normstack.data_pipeline.corpus import Corpus
from normstack.data_pipeline.manifest import Split
from normstack.data_pipeline.order import Blend, Permutation, samples_per_epoch


class Samples:
    """An endless series of sequences, each decided by the seed and its index alone."""

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, split: Split) -> None:
        self._sources = [source for source in corpus.sources if source.streams[split].tokens]
        if not self._sources:
            raise InputError(f"No source in data.sources has a {split} split.")
        self._streams = [source.streams[split] for source in self._sources]
        self._blend = Blend([source.weight for source in self._sources])
        self._seq_len = seq_len
        self._vocab_size = corpus.vocab_size
        self._key = f"train {seed}" if split == "train" else split
        self._latest: dict[int, tuple[int, Permutation]] = {}

    def read(self, first: int, count: int) -> np.ndarray:
        """Samples `first` to `first + count - 1`, as int64 of shape [count, seq_len + 1]."""
        batch = np.empty((count, self._seq_len + 1), np.int64)
        for row in range(count):
            source, earlier = self._blend.locate(int(first) + row)
            batch[row] = self._streams[source].read(self._start(source, earlier), self._seq_len + 1)
        # As unsigned numbers, negative ids are too large as well.
        if count and batch.view(np.uint64).max() >= self._vocab_size:
            raise self._foreign_token_error(batch, first)
        return batch

    def _start(self, source: int, earlier: int) -> int:
        size = samples_per_epoch(self._streams[source].tokens, self._seq_len)
        epoch, position = divmod(earlier, size)
        latest = self._latest.get(source)
        if latest is None or latest[0] != epoch:
            latest = self._latest[source] = epoch, Permutation(size, f"{self._key} {source} {epoch}")
        return latest[1][position] * self._seq_len

    def _foreign_token_error(self, batch: np.ndarray, first: int) -> InputError:
        row, column = np.argwhere(batch.view(np.uint64) >= self._vocab_size)[0]
        source, _ = self._blend.locate(int(first + row))
        return InputError(
            f"{self._sources[source].name} holds token id {batch[row, column]}, outside the vocabulary of "
            f"{self._vocab_size}. Either data.vocab_size is too small, or the data is damaged or comes "
            "from another tokenizer."
        )
