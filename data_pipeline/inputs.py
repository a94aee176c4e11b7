"""From the command line's files, folders and globs to an ordered list of files."""

import glob
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import Literal

from normstack.configs.errors import InputError

Kind = Literal["text", "JSON Lines", "Parquet"]
Compression = Literal["gzip", "zstd", "bzip2", "xz"]

KINDS: dict[str, Kind] = {
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".json": "JSON Lines",
    ".parquet": "Parquet",
}
COMPRESSIONS: dict[str, Compression] = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bzip2",
    ".xz": "xz",
}
# A tar of text files is valid UTF-8, and would pass for one.
BUNDLES = {".tar", ".tgz", ".zip", ".7z", ".rar"}


@dataclass(frozen=True)
class InputFile:
    path: Path
    size: int
    modified: int
    kind: Kind
    compression: Compression | None


def find_inputs(patterns: Iterable[str], out: Path) -> list[InputFile]:
    """Each file once, in the order given, and by name within a folder or glob."""
    matches = [match for pattern in patterns for match in _expand(pattern)]
    files = [describe_file(path) for path in _walk(matches, out.resolve())]
    if not files:
        raise InputError("The inputs hold no files, apart from hidden ones and those in --out.")
    return files


def _expand(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 (a Path would turn "" into ".")
    if os.path.lexists(pattern):
        return [Path(pattern)]
    matches = glob.glob(pattern, recursive=True)  # noqa: PTH207 (Path.glob refuses absolute patterns)
    if not matches:
        raise InputError(f"No file or folder matches '{pattern}'.")
    return sorted(map(Path, matches))


def _walk(matches: list[Path], out: Path) -> Iterator[Path]:
    waiting = matches[::-1]
    seen = set()
    while waiting:
        path = waiting.pop()
        real = Path(os.path.realpath(path, strict=True))  # Path.resolve raises no OSError for a loop.
        if real in seen or real.is_relative_to(out):
            continue
        seen.add(real)
        if path.is_dir():
            waiting += sorted((entry for entry in path.iterdir() if entry.name[0] != "."), reverse=True)
        else:
            yield path


def describe_file(path: Path) -> InputFile:
    status = path.stat()
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Save its content to one first.")
    name = Path(path.name.lower())
    compression = COMPRESSIONS.get(name.suffix)
    suffix = Path(name.stem).suffix if compression else name.suffix
    kind = KINDS.get(suffix, "text")
    if suffix in BUNDLES or (kind == "Parquet" and compression):
        raise InputError(f"{path} cannot be read as it is. Unpack it first.")
    return InputFile(path, status.st_size, status.st_mtime_ns, kind, compression)


def paths_hash(files: Iterable[InputFile]) -> str:
    return sha256(b"\0".join(os.fsencode(file.path.resolve()) for file in files)).hexdigest()[:16]


def running_stamps(files: Iterable[InputFile]) -> list[str]:
    """Entry `n` is a hash of the sizes and times of the first `n` files."""
    stamps = [""]
    for file in files:
        stamps.append(sha256(f"{stamps[-1]} {file.size} {file.modified}".encode()).hexdigest()[:16])
    return stamps


def part_bounds(files: Sequence[InputFile], parts: int) -> list[int]:
    """Cuts the list into runs of similar size, so that the parts end to end equal one machine's output."""
    ends = list(accumulate(file.size + 1 for file in files))
    owners = [(end - 1 - file.size // 2) * parts // ends[-1] for file, end in zip(files, ends, strict=True)]
    return [bisect_left(owners, part) for part in range(parts + 1)]
