"""The sources of a run, opened and checked against each other."""

from dataclasses import dataclass
from fractions import Fraction
from hashlib import sha256
from pathlib import Path
from typing import Any

from normstack.configs.errors import InputError, SettingError, suggest
from normstack.configs.schema import DataConfig, SourceConfig
from normstack.configs.values import BUILTIN_PREFIX
from normstack.data_pipeline.manifest import MANIFEST_NAME, SPLITS, Manifest, Split, TokenizerRecord
from normstack.data_pipeline.order import Blend, samples_per_epoch
from normstack.data_pipeline.token_files import TokenFile, TokenStream

STDLIB = f"{BUILTIN_PREFIX}stdlib"
PROBES, PROBE_TOKENS = 64, 16_384


@dataclass(frozen=True)
class Source:
    name: str
    weight: Fraction
    streams: dict[Split, TokenStream]
    fingerprint: str
    """Stands for the training tokens."""
    folder: Path
    manifest: Manifest | None
    """None for a Megatron pair that we did not prepare."""


@dataclass(frozen=True)
class Corpus:
    sources: list[Source]
    seq_len: int
    vocab_size: int
    eos_id: int | None
    tokenizer_file: Path | None
    tokenizer_sha256: str | None

    @property
    def has_validation(self) -> bool:
        return any(source.streams["validation"].tokens for source in self.sources)

    @property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to resume. It holds no path, so data may move."""
        return {
            "tokenizer": self.tokenizer_sha256,
            "vocab_size": self.vocab_size,
            "tokens": [f"{source.streams['train'].tokens} {source.fingerprint}" for source in self.sources],
            "weights": [str(share) for share in self._shares()],
        }

    def describe(self, samples: int) -> list[str]:
        """A line per source, with the epochs that it gets in this many sequences."""
        shares = self._shares()
        lines = []
        for source, share, count in zip(self.sources, shares, Blend(shares).counts(samples), strict=True):
            tokens = source.streams["train"].tokens
            epochs = count / samples_per_epoch(tokens, self.seq_len)
            shown = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
            note = " (its tokenizer cannot be checked)" if self.tokenizer_file and not source.manifest else ""
            lines.append(
                f"{source.name}: {tokens:,} tokens, {float(share):.1%} of the samples, {shown} epochs{note}"
            )
        return lines

    def _shares(self) -> list[Fraction]:
        total = sum(source.weight for source in self.sources)
        return [source.weight / total for source in self.sources]


def open_corpus(data: DataConfig) -> Corpus:
    if not data.sources:
        raise SettingError(
            "data.sources", f"is empty. Name a folder made by `normstack prepare`, or {STDLIB}."
        )
    # Paths go first, so that a wrong one is refused before the built-in corpus is prepared.
    by_cost = sorted(enumerate(data.sources), key=lambda entry: entry[1].path == STDLIB)
    try:
        opened = {number: _open_source(config, data.seq_len) for number, config in by_cost}
        sources = [opened[number] for number in sorted(opened)]
        shared = _shared_tokenizer(sources)
    except InputError as error:
        raise SettingError("data.sources", str(error)) from None

    if shared:
        file, tokenizer = shared
        for key in ("vocab_size", "eos_id"):
            if getattr(data, key) not in (None, getattr(tokenizer, key)):
                raise SettingError(
                    f"data.{key}",
                    f"is {getattr(data, key)}, but the data's tokenizer, {file}, has "
                    f"{getattr(tokenizer, key)}. Leave it unset.",
                )
        return Corpus(sources, data.seq_len, tokenizer.vocab_size, tokenizer.eos_id, file, tokenizer.sha256)
    if data.vocab_size is None:
        raise SettingError("data.vocab_size", "must be set, because Megatron files do not record it.")
    if data.eos_id is None and data.mask_documents:
        raise SettingError(
            "data.eos_id", "must be set for data.mask_documents, because Megatron files do not record it."
        )
    if data.eos_id is not None and data.eos_id >= data.vocab_size:
        raise SettingError("data.eos_id", f"must be below data.vocab_size={data.vocab_size}.")
    return Corpus(sources, data.seq_len, data.vocab_size, data.eos_id, None, None)


def _open_source(config: SourceConfig, seq_len: int) -> Source:
    # Read as the decimal that was typed, 0.1 to 0.3 is exactly 1 to 3.
    weight = Fraction(str(config.weight))
    try:
        path = _locate(config.path)
        source = (_open_folder if path.is_dir() else _open_pair)(config.path, weight, path)
    except OSError as error:
        raise InputError(f"Cannot open {error.filename or config.path}: {error.strerror}.") from None
    if (tokens := source.streams["train"].tokens) <= seq_len:
        raise InputError(
            f"{config.path} has {tokens:,} training tokens, too few for one sequence of "
            f"data.seq_len={seq_len}."
        )
    return source


def _locate(name: str) -> Path:
    """A prepared folder or a pair's prefix."""
    if name == STDLIB:
        from normstack.data_pipeline.builtin import stdlib_folder  # Other sources need no tokenizer loaded.

        return stdlib_folder()
    if name.startswith(BUILTIN_PREFIX):
        raise InputError(f"there is no {name}. {suggest(name, [STDLIB])}")
    path = Path(name)
    if path.is_dir() or Path(f"{path}.idx").exists() or Path(f"{path}.bin").exists():
        return path
    if not path.exists():
        raise InputError(f"{path} does not exist, neither as a folder nor as a `.bin`/`.idx` pair.")
    if path.suffix in (".bin", ".idx"):
        return path.with_suffix("")
    raise InputError(f"{path} is not prepared. Run `normstack prepare` on it, and name the output folder.")


def _open_folder(name: str, weight: Fraction, folder: Path) -> Source:
    manifest = Manifest.read(folder)
    streams = {}
    for split in SPLITS:
        record = manifest.splits[split]
        streams[split] = TokenStream([TokenFile.open(folder / prefix) for prefix in record.files])
        if streams[split].tokens != record.tokens:
            raise InputError(
                f"{folder} has {streams[split].tokens:,} {split} tokens, but its {MANIFEST_NAME} says "
                f"{record.tokens:,}. Copy or prepare it again."
            )
    fingerprint = f"{manifest.splits['train'].checksum:016x}{_probe(streams['train'])}"
    return Source(name, weight, streams, fingerprint, folder, manifest)


def _open_pair(name: str, weight: Fraction, prefix: Path) -> Source:
    stream = TokenStream([TokenFile.open(prefix)])
    streams: dict[Split, TokenStream] = {"train": stream, "validation": TokenStream([])}
    return Source(name, weight, streams, _probe(stream), prefix.parent, _manifest_listing(prefix))


def _manifest_listing(prefix: Path) -> Manifest | None:
    """A pair that is named inside a prepared folder keeps that folder's tokenizer."""
    try:
        manifest = Manifest.read(prefix.parent)
    except InputError:
        return None
    return manifest if any(prefix.name in split.files for split in manifest.splits.values()) else None


def _probe(stream: TokenStream) -> str:
    """A hash of evenly spaced stretches, since reading terabytes would hold up every start."""
    digest = sha256()
    length = min(PROBE_TOKENS, -(-stream.tokens // PROBES))
    for probe in range(PROBES if length else 0):
        digest.update(stream.read((stream.tokens - length) * probe // (PROBES - 1), length).tobytes())
    return digest.hexdigest()[:16]


def _shared_tokenizer(sources: list[Source]) -> tuple[Path, TokenizerRecord] | None:
    known = [(source, source.manifest.tokenizer) for source in sources if source.manifest]
    if not known:
        return None
    first, tokenizer = known[0]
    file = first.folder / tokenizer.file
    for source, other in known:
        if (other.sha256, other.eos_id) != (tokenizer.sha256, tokenizer.eos_id):
            raise InputError(
                f"{first.name} and {source.name} were prepared with different tokenizers. "
                f"Prepare the second again with `--tokenizer {file}`."
            )
        copy = source.folder / other.file
        if not copy.is_file() or sha256(copy.read_bytes()).hexdigest() != other.sha256:
            raise InputError(
                f"{copy} is missing, or is not the tokenizer that made this data. "
                "Restore it, or prepare the data again."
            )
    return file, tokenizer
