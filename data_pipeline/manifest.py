"""`manifest.json`: written last, it marks a prepared folder as finished and says what it holds."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from normstack.configs.errors import InputError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
UNFINISHED_NAME = "unfinished"
CHECKSUM_PRIME = 2**64 - 59

Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")


class Counts(BaseModel, frozen=True):
    documents: int = 0
    bytes: int = 0
    """Of the text, in UTF-8."""
    tokens: int = 0
    """With the token that ends each document."""
    checksum: int = 0
    """The `.bin` data as one big-endian number, modulo a prime. Unlike a hash, it adds up over parts."""

    def followed_by(self, later: "Counts", token_bytes: int) -> "Counts":
        shift = pow(256, later.tokens * token_bytes, CHECKSUM_PRIME)
        return Counts(
            documents=self.documents + later.documents,
            bytes=self.bytes + later.bytes,
            tokens=self.tokens + later.tokens,
            checksum=(self.checksum * shift + later.checksum) % CHECKSUM_PRIME,
        )


def checksum(data: bytes) -> int:
    return int.from_bytes(data, "big") % CHECKSUM_PRIME


class SplitRecord(Counts, frozen=True):
    files: list[str]
    """Prefixes of the `.bin`/`.idx` pairs, in order."""


class TokenizerRecord(BaseModel, frozen=True):
    file: str
    sha256: str
    vocab_size: int
    eos_id: int


class Recipe(BaseModel, frozen=True):
    """All that decides the output. Only the same recipe may continue or join a folder's work."""

    paths: str
    """A hash of the input files' paths."""
    stamp: str
    """A hash of their sizes and times."""
    field: str
    held_out: float
    skip_bad: bool
    vocab_size: int | None
    tokenizer: str | None
    eos_id: int | None
    parts: int


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    tokenizer: TokenizerRecord
    splits: dict[Split, SplitRecord]
    skipped: dict[str, int]
    input_files: int
    input_bytes: int
    recipe: Recipe

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST_NAME
        if not path.exists() and (folder / UNFINISHED_NAME).exists():
            raise InputError(
                f"{folder} is unfinished. Run its `normstack prepare` command again to complete it."
            )
        if not path.exists():
            raise InputError(
                f"{folder} has no {MANIFEST_NAME}. Make a prepared folder with `normstack prepare`, "
                "or name a Megatron pair by its path without `.bin`."
            )
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has format version {content['format_version']}, and this release reads "
                    f"up to {FORMAT_VERSION}. Upgrade normstack."
                )
            return cls.model_validate(content)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(f"{path} is damaged, or `normstack prepare` did not write it.") from None
