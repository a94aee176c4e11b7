"""Faster SentencePiece BPE with the same ids: each distinct word is encoded once.

BPE only ever merges neighbours into a piece of the vocabulary. If no piece has a space after something
else, no merge crosses the start of a run of spaces, so a text's ids are its words' ids end to end.
"""

import re
from collections.abc import Callable

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

SPACE_MARK = "\u2581"
WORD = re.compile(" *[^ ]+| +")
CROSSES_WORDS = re.compile(f"[^{SPACE_MARK}]{SPACE_MARK}| ")
MAX_WORDS = 200_000
MAX_WORD_LENGTH = 100


class WordEncoder(dict[str, bytes]):
    """Maps a word to its packed ids."""

    def __init__(
        self, model: SentencePieceProcessor, prefix: str, pack: Callable[[list[int]], bytes]
    ) -> None:
        self._model, self._prefix, self._pack = model, prefix, pack
        self._literal_mark = pack([model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()])

    def __missing__(self, word: str) -> bytes:
        ids = self._pack(self._model.encode(word))
        if len(word) <= MAX_WORD_LENGTH:
            if len(self) >= MAX_WORDS:
                self.clear()
            self[word] = ids
        return ids

    def encode(self, text: str) -> bytes:
        # SentencePiece would take a literal U+2581 for a space. Spelled in bytes, it decodes as itself.
        runs = (text and self._prefix + text).split(SPACE_MARK)
        return self._literal_mark.join(b"".join(map(self.__getitem__, WORD.findall(run))) for run in runs)


def word_encoder(content: bytes, pack: Callable[[list[int]], bytes]) -> WordEncoder | None:
    """An encoder for this model, unless encoding word by word could change an id."""
    proto = ModelProto.FromString(content)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    is_exact = (
        trainer.model_type == TrainerSpec.BPE
        and trainer.byte_fallback
        and not trainer.treat_whitespace_as_suffix
        and normalizer.escape_whitespaces
        and not normalizer.remove_extra_whitespaces
        and not normalizer.precompiled_charsmap
        and not any(piece.type == piece.UNUSED or CROSSES_WORDS.search(piece.piece) for piece in proto.pieces)
    )
    if not is_exact:
        return None
    # The leading space that some models add belongs to the text, not to each word.
    prefix = " " if normalizer.add_dummy_prefix else ""
    normalizer.add_dummy_prefix = False
    return WordEncoder(SentencePieceProcessor(model_proto=proto.SerializeToString()), prefix, pack)
