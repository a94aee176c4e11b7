"""Faster SentencePiece BPE with the same ids: each distinct word is encoded once.

BPE only ever merges neighbours into a piece of the vocabulary. So it never merges two characters that
stand side by side in no piece, and a text that is cut between such characters has the ids of its cuts,
end to end. We cut before spaces, and between letters and other characters.
"""

import re
from collections import defaultdict
from itertools import pairwise
from string import ascii_letters

import numpy as np
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

SPACE_MARK = "\u2581"
CROSSES_WORDS = re.compile(f"[^{SPACE_MARK}]{SPACE_MARK}| ")
MAX_WORDS = 200_000
MAX_WORD_LENGTH = 100
# With fewer spaces than one in this many characters, as in Chinese, words rarely repeat.
SPARSE_SPACES = 12


def packed_ids(model: SentencePieceProcessor, text: str, dtype: np.dtype) -> bytes:
    return model.encode(text, return_type="numpy").astype(dtype).tobytes()


class WordEncoder(dict[str, bytes]):
    """Maps a word to its packed ids."""

    def __init__(self, model: SentencePieceProcessor, letters: str, prefix: str, dtype: np.dtype) -> None:
        self._model, self._prefix, self._dtype = model, prefix, dtype
        letters = re.escape(letters)
        self._words = re.compile(f" *+(?:[{letters}]++|[^ {letters}]++)| +").findall
        mark = [model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        self._literal_mark = np.array(mark, dtype).tobytes()

    def __missing__(self, word: str) -> bytes:
        ids = packed_ids(self._model, word, self._dtype)
        if len(word) <= MAX_WORD_LENGTH:
            if len(self) >= MAX_WORDS:
                self.clear()
            self[word] = ids
        return ids

    def encode(self, text: str) -> bytes:
        # SentencePiece would take a literal U+2581 for a space. Spelled in bytes, it decodes as itself.
        runs = (text and self._prefix + text).split(SPACE_MARK)
        return self._literal_mark.join(map(self._encode_run, runs))

    def _encode_run(self, run: str) -> bytes:
        if not run.isascii() and run.count(" ") * SPARSE_SPACES < len(run):
            return packed_ids(self._model, run, self._dtype)
        return b"".join(map(self.__getitem__, self._words(run)))


def word_encoder(content: bytes, dtype: np.dtype) -> WordEncoder | None:
    """An encoder for this model, unless encoding word by word could change an id."""
    proto = ModelProto.FromString(content)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    kinds = ModelProto.SentencePiece
    pieces = [piece.piece for piece in proto.pieces if piece.type in (kinds.NORMAL, kinds.USER_DEFINED)]
    is_exact = (
        trainer.model_type == TrainerSpec.BPE
        and trainer.byte_fallback
        and not trainer.treat_whitespace_as_suffix
        and normalizer.escape_whitespaces
        and not normalizer.remove_extra_whitespaces
        and not normalizer.precompiled_charsmap
        and not any(piece.type == kinds.UNUSED for piece in proto.pieces)
        and not any(map(CROSSES_WORDS.search, pieces))
    )
    if not is_exact:
        return None
    # The leading space that some models add belongs to the text, not to each word.
    prefix = " " if normalizer.add_dummy_prefix else ""
    normalizer.add_dummy_prefix = False
    model = SentencePieceProcessor(model_proto=proto.SerializeToString())
    return WordEncoder(model, _letters(pieces), prefix, dtype)


def _letters(pieces: list[str]) -> str:
    """The ASCII letters and every character that pieces join to them, directly or through others."""
    neighbours = defaultdict(set)
    for left, right in {pair for piece in pieces for pair in pairwise(piece.lstrip(SPACE_MARK))}:
        neighbours[left].add(right)
        neighbours[right].add(left)
    letters, newest = set(), set(ascii_letters)
    while newest:
        letters |= newest
        newest = {other for letter in newest for other in neighbours[letter]} - letters
    return "".join(sorted(letters))
