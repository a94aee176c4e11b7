"""Streams files as blocks of whole records. It only cuts: parsing is left to the workers."""

import bz2
import codecs
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any, BinaryIO, NamedTuple

from normstack.configs.errors import InputError, suggest
from normstack.data_pipeline.inputs import Compression, InputFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 2**20
MAX_LINE_BYTES = 64 * 2**20
MAX_WHOLE_TEXT_BYTES = 2**20
TEXT_SECTION_BYTES = 2**14
PARQUET_BATCH_ROWS = 64

DECOMPRESSORS: dict[Compression | None, Callable[[BinaryIO], Any]] = {
    None: lambda raw: raw,
    "gzip": gzip.open,
    # Corpora packed with `zstd --long=31` need a larger window than the default allows.
    "zstd": lambda raw: zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.open,
    "xz": lzma.open,
}


class Fault(NamedTuple):
    """A record that is no document. `reason` is the name under which a skip is counted."""

    reason: str
    problem: str


@dataclass(frozen=True)
class Block:
    file: InputFile
    first_line: int
    content: bytes | list[bytes | Fault]
    """Whole lines of JSON or one text document; or else records that are already apart."""
    position: int
    """Roughly how much of the file on disk has been read."""

    @property
    def size(self) -> int:
        records = [self.content] if isinstance(self.content, bytes) else self.content
        return sum(len(record) + 64 for record in records)  # Empty records take memory too.


def read_blocks(file: InputFile, field: str) -> Iterator[Block]:
    """The same file always gives the same blocks, which lets a resumed run count its way back."""
    if file.compression and not file.size:
        raise InputError(f"{file.path} is empty, which no {file.compression} file is. Download it again.")
    with file.path.open("rb") as raw:
        try:
            if file.kind == "Parquet":
                yield from _parquet_blocks(file, raw, field)
                return
            with DECOMPRESSORS[file.compression](raw) as stream:
                line = 1
                for content in _text_documents(stream) if file.kind == "text" else _whole_lines(stream):
                    yield Block(file, line, content, raw.tell())
                    line += content.count(b"\n") if isinstance(content, bytes) else 1
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise _damaged(file, error) from None


def _damaged(file: InputFile, error: Exception) -> InputError:
    return InputError(
        f"{file.path} is truncated, damaged or not {file.compression or file.kind}: "
        f"{str(error).strip().rstrip('.')}. Download it again, or leave it out."
    )


def _whole_lines(stream: BufferedIOBase) -> Iterator[bytes | list[bytes | Fault]]:
    while data := stream.read(BLOCK_BYTES):
        last_line = data.rfind(b"\n") + 1
        data += stream.readline(MAX_LINE_BYTES + 1 - (len(data) - last_line))
        if len(data) - last_line <= MAX_LINE_BYTES or data.endswith(b"\n"):
            yield data
            continue
        yield data[:last_line]
        yield [Fault("too_long", f"the line is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB")]
        while (rest := stream.readline(BLOCK_BYTES)) and not rest.endswith(b"\n"):
            pass


def _text_documents(stream: BufferedIOBase) -> Iterator[bytes]:
    """A small file is one document. A large one is cut up, so that workers and both splits share it."""
    data = stream.read(MAX_WHOLE_TEXT_BYTES + 1)
    is_small = len(data) <= MAX_WHOLE_TEXT_BYTES
    data = data.removeprefix(codecs.BOM_UTF8)
    if is_small:
        yield data if data.strip() else b""
        return
    start = 0
    while True:
        if len(data) - start <= TEXT_SECTION_BYTES:
            data, start = data[start:] + stream.read(BLOCK_BYTES), 0
        if len(data) - start <= TEXT_SECTION_BYTES:
            yield data
            return
        end = _section_end(data, start, start + TEXT_SECTION_BYTES)
        yield data[start:end]
        start = end


def _section_end(data: bytes, start: int, limit: int) -> int:
    for separator in (b"\n\n", b"\n\r\n", b"\n", b" "):
        if (found := data.rfind(separator, start + 1, limit)) >= 0:
            return found + len(separator)
    # Step back over UTF-8's continuation bytes, to the start of a character.
    return next((end for end in range(limit, limit - 4, -1) if data[end] & 0xC0 != 0x80), limit)


def _parquet_blocks(file: InputFile, raw: BinaryIO, field: str) -> Iterator[Block]:
    import pyarrow  # Slow to load, and most corpora do not need it.
    from pyarrow.parquet import ParquetFile

    try:
        # Unbuffered, a whole row group would be read at once, and that may be the whole file.
        table = ParquetFile(raw, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True)
        rows, schema = table.metadata.num_rows, table.schema_arrow
        if field not in schema.names:
            raise InputError(f"{file.path}: {missing_field(field, schema.names).problem}")
        kind = schema.field(field).type
        values = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
        if str(values).removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
            raise InputError(f"{file.path}: '{field}' holds {kind}, not text. Choose another with --field.")
        null = not_text(field, "null")
        done = 0
        for batch in table.iter_batches(PARQUET_BATCH_ROWS, columns=[field], use_threads=False):
            texts = batch.column(0).cast(pyarrow.large_binary()).to_pylist()
            records = [null if text is None else text for text in texts]
            yield Block(file, done + 1, records, file.size * (done + len(texts)) // rows)
            done += len(texts)
    except pyarrow.ArrowException as error:
        raise _damaged(file, error) from None


def missing_field(field: str, present: Iterable[str]) -> Fault:
    shown = [name[:40] for name in list(present)[:50]]
    return Fault("missing_field", f"there is no field '{field}'; --field names it. {suggest(field, shown)}")


def not_text(field: str, found: str) -> Fault:
    return Fault("not_text", f"'{field}' holds {found}, not text")
