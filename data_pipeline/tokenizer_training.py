"""Trains SentencePiece on an even sample of the whole corpus, in bounded memory."""

import heapq
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sentencepiece import SentencePieceTrainer

from normstack.configs.errors import InputError
from normstack.data_pipeline.documents import read_documents, text_hash
from normstack.data_pipeline.encoding import Job, Position
from normstack.data_pipeline.manifest import Recipe
from normstack.data_pipeline.tokenizer import SentencePieceTokenizer

EXCERPT_CHARACTERS = 2048
SAMPLE_BYTES_PER_PIECE = 512
EXCERPT_OVERHEAD = 32

Excerpt = tuple[int, bytes]


class Found(NamedTuple):
    excerpts: list[Excerpt]
    held_out: int
    skipped: Counter[str]
    end: Position


@dataclass(frozen=True)
class ExcerptFinder:
    """A worker's task: the training excerpts whose hashes are low enough to enter the sample."""

    recipe: Recipe

    def __call__(self, task: tuple[Job, int]) -> Found:
        job, ceiling = task
        skipped: Counter[str] = Counter()
        documents = list(read_documents(job.blocks, self.recipe, skipped))
        texts = [document.text for document in documents if document.split == "train"]
        excerpts = (
            text[start : start + EXCERPT_CHARACTERS].encode()
            for text in texts
            for start in range(0, len(text), EXCERPT_CHARACTERS)
        )
        low = [(rank, excerpt) for excerpt in excerpts if (rank := text_hash(excerpt)) < ceiling]
        return Found(low, len(documents) - len(texts), skipped, job.end)


class Sample:
    """The distinct excerpts with the lowest hashes, which no order of arrival changes."""

    def __init__(self, vocab_size: int) -> None:
        self.ceiling = 2**64
        self._room = vocab_size * SAMPLE_BYTES_PER_PIECE
        self._highest_first: list[int] = []
        self._excerpts: dict[int, bytes] = {}

    def add(self, excerpts: Iterable[Excerpt]) -> None:
        for rank, excerpt in excerpts:
            if rank >= self.ceiling or rank in self._excerpts:
                continue
            self._excerpts[rank] = excerpt
            heapq.heappush(self._highest_first, -rank)
            self._room -= len(excerpt) + EXCERPT_OVERHEAD
            while self._room < 0:
                self.ceiling = -heapq.heappop(self._highest_first)
                self._room += len(self._excerpts.pop(self.ceiling)) + EXCERPT_OVERHEAD

    def excerpts(self) -> list[bytes]:
        return [self._excerpts[rank] for rank in sorted(self._excerpts)]


def train_tokenizer(excerpts: list[bytes], vocab_size: int) -> SentencePieceTokenizer:
    """A model that loses nothing. It has fewer pieces than asked if the text offers no more."""
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(excerpts),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            byte_fallback=True,
            split_digits=True,
            max_sentence_length=4 * EXCERPT_CHARACTERS,
            num_threads=1,  # The count is saved in the model, whose bytes must not depend on the machine.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(
                f"--vocab-size {vocab_size} has no room for this text's common characters. "
                f"Use well above {needed[1]}."
            ) from None
        raise InputError(f"SentencePiece could not train on this text: {error}") from None
    return SentencePieceTokenizer(model.getvalue())
