"""One interface to SentencePiece models and Hugging Face's `tokenizer.json`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import numpy as np
import tokenizers
from sentencepiece import SentencePieceProcessor

from normstack.configs.durable import write_whole
from normstack.configs.errors import InputError
from normstack.data_pipeline.manifest import TokenizerRecord
from normstack.data_pipeline.token_files import token_type
from normstack.data_pipeline.word_cache import packed_ids, word_encoder

MAX_FILE_BYTES = 256 * 2**20
CONFIG_NAME = "tokenizer_config.json"
USUAL_EOS_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]")
HARD_TEXT = "def f():\r\n\treturn  'Å…' \n\n    深度 🙂 \uff21B </s> <unk> "


class Tokenizer(ABC):
    """Text is only ever text: what looks like a special token is spelled out, and none is added."""

    file_name: str
    vocab_size: int
    eos_id: int
    eos_token: str
    content: bytes

    @abstractmethod
    def encode_packed(self, text: str) -> bytes:
        """The ids as a `.bin` file stores them."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids, without special tokens."""

    def encode(self, text: str) -> list[int]:
        return np.frombuffer(self.encode_packed(text), self.dtype).tolist()

    def pack(self, ids: list[int]) -> bytes:
        return np.array(ids, self.dtype).tobytes()

    @cached_property
    def dtype(self) -> np.dtype:
        return token_type(self.vocab_size)

    @property
    def is_lossless(self) -> bool:
        return self.decode(self.encode(HARD_TEXT)) == HARD_TEXT

    @property
    def record(self) -> TokenizerRecord:
        digest = sha256(self.content).hexdigest()
        return TokenizerRecord(
            file=self.file_name, sha256=digest, vocab_size=self.vocab_size, eos_id=self.eos_id
        )

    def save(self, folder: Path) -> None:
        """Write what `load_tokenizer` needs to give this tokenizer again."""
        write_whole(folder / self.file_name, self.content)
        write_whole(folder / CONFIG_NAME, json.dumps({"eos_token": self.eos_token}).encode())


class SentencePieceTokenizer(Tokenizer):
    file_name = "tokenizer.model"

    def __init__(self, content: bytes, eos_token: str | None = None) -> None:
        self.content = content
        self._model = model = SentencePieceProcessor()
        try:
            model.load_from_serialized_proto(content)
        except (RuntimeError, ValueError):
            raise InputError("it is neither a SentencePiece model nor named `*.json`.") from None
        self.vocab_size = model.vocab_size()
        if eos_token is None and model.eos_id() >= 0:
            eos_token = model.id_to_piece(model.eos_id())
        if eos_token is None or model.id_to_piece(model.piece_to_id(eos_token)) != eos_token:
            raise _no_eos_error(eos_token)
        self.eos_token, self.eos_id = eos_token, model.piece_to_id(eos_token)
        self._words = word_encoder(content, self.dtype)

    def encode_packed(self, text: str) -> bytes:
        if self._words is not None:
            return self._words.encode(text)
        return packed_ids(self._model, text, self.dtype)

    def decode(self, ids: Iterable[int]) -> str:
        return self._model.decode([token for token in map(int, ids) if token != self.eos_id])


class HuggingFaceTokenizer(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(self, content: bytes, eos_token: str | None = None) -> None:
        self.content = content
        try:
            self._model = model = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"it is not a Hugging Face tokenizer: {error}.") from None
        # The file may carry settings for fine-tuning, which would cut, pad or randomise documents.
        model.no_truncation()
        model.no_padding()
        if getattr(model.model, "dropout", None):
            model.model.dropout = None
        model.encode_special_tokens = True
        vocabulary = model.get_vocab()
        usual = [token for token in USUAL_EOS_TOKENS if token in vocabulary]
        if eos_token is None and len(usual) == 1:
            eos_token = usual[0]
        if eos_token is None or eos_token not in vocabulary:
            raise _no_eos_error(eos_token)
        self.eos_token, self.eos_id = eos_token, vocabulary[eos_token]
        self.vocab_size = max(vocabulary.values()) + 1

    def encode_packed(self, text: str) -> bytes:
        try:
            return self.pack(self._model.encode(text, add_special_tokens=False).ids)
        except Exception as error:
            raise InputError(f"The tokenizer cannot encode {text[:40]!r}: {error}.") from None

    def decode(self, ids: Iterable[int]) -> str:
        return self._model.decode([token for token in map(int, ids) if token != self.eos_id])


def _no_eos_error(eos_token: str | None) -> InputError:
    problem = f"it has no token '{eos_token}'" if eos_token else "it does not say which token ends a document"
    return InputError(f"{problem}. Name one of its tokens with --eos-token.")


def load_tokenizer(path: Path | str, eos_token: str | None = None) -> Tokenizer:
    """Load a file, or the one in a folder. A `tokenizer_config.json` beside it may name the end token."""
    path = Path(path).expanduser()
    if path.is_dir():
        model = path / SentencePieceTokenizer.file_name
        path = model if model.exists() else path / HuggingFaceTokenizer.file_name
    kind = HuggingFaceTokenizer if path.suffix.lower() == ".json" else SentencePieceTokenizer
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
        return kind(path.read_bytes(), eos_token or _configured_eos(path.with_name(CONFIG_NAME)))
    except OSError as error:
        raise InputError(f"Cannot read the tokenizer {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"Cannot use the tokenizer {path}: {error}") from None


def _configured_eos(config: Path) -> str | None:
    if not config.exists():
        return None
    try:
        token = json.loads(config.read_bytes()).get("eos_token")
        token = token["content"] if isinstance(token, dict) else token
    except (ValueError, AttributeError, KeyError, RecursionError):
        raise InputError(f"{config.name} beside it is damaged. Repair it, or pass --eos-token.") from None
    return None if token is None else str(token)
