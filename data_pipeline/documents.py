"""From blocks to documents, and which of them are held out."""

import codecs
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import NamedTuple

from normstack.configs.errors import InputError
from normstack.data_pipeline.manifest import Recipe, Split
from normstack.data_pipeline.readers import Block, Fault, missing_field, not_text


class Text(NamedTuple):
    text: str
    utf8: bytes


class Document(NamedTuple):
    text: str
    size: int
    split: Split


def text_hash(data: bytes) -> int:
    return int.from_bytes(sha256(data).digest()[:8], "big")


def read_documents(blocks: Iterable[Block], recipe: Recipe, skipped: Counter[str]) -> Iterator[Document]:
    """The blocks' documents in order. Records that are left out are counted in `skipped`."""
    for block in blocks:
        for line, record in _records(block, recipe.field):
            if isinstance(record, Fault):
                if not recipe.skip_bad:
                    raise _refusal(block, line, record)
                skipped[record.reason] += 1
            elif record.utf8:
                is_held_out = text_hash(record.utf8) < recipe.held_out * 2**64
                yield Document(record.text, len(record.utf8), "validation" if is_held_out else "train")
            else:
                skipped["empty"] += 1


def _records(block: Block, field: str) -> Iterator[tuple[int, Text | Fault]]:
    if isinstance(block.content, list):
        for row, value in enumerate(block.content, block.first_line):
            yield (row, value) if isinstance(value, Fault) else (row, _plain_text(value)[1])
    elif block.file.kind == "text":
        lines_before, record = _plain_text(block.content)
        yield block.first_line + lines_before, record
    else:
        for number, line in enumerate(block.content.splitlines(), block.first_line):
            # Files joined with `cat` have a BOM in the middle too.
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, _json_text(line, field)


def _plain_text(data: bytes) -> tuple[int, Text | Fault]:
    """The record, and how many lines come before its fault."""
    try:
        return 0, Text(data.decode(), data)
    except UnicodeDecodeError as error:
        return data.count(b"\n", 0, error.start), _bad_utf8(error)


def _json_text(line: bytes, field: str) -> Text | Fault:
    try:
        record = json.loads(line.decode())
    except UnicodeDecodeError as error:
        return _bad_utf8(error)
    except json.JSONDecodeError as error:
        return _broken_json(f"{error.msg.removesuffix(' at')} at column {error.colno}")
    except (RecursionError, ValueError):
        return _broken_json("its nesting or a number is beyond Python's limits")
    if not isinstance(record, dict):
        return _broken_json(f"it is {_json_type(record)}")
    if field not in record:
        return missing_field(field, record)
    if not isinstance(record[field], str):
        return not_text(field, _json_type(record[field]))
    try:
        return Text(record[field], record[field].encode())
    except UnicodeEncodeError:
        return Fault("bad_utf8", f"'{field}' holds half of a surrogate pair, which UTF-8 cannot express")


def _json_type(value: object) -> str:
    names = {type(None): "null", bool: "a boolean", list: "an array", dict: "an object", str: "a string"}
    return names.get(type(value), "a number")


def _broken_json(detail: str) -> Fault:
    return Fault("broken_json", f"the line is not one JSON object, as JSON Lines requires: {detail}")


def _bad_utf8(error: UnicodeDecodeError) -> Fault:
    return Fault("bad_utf8", f"byte 0x{error.object[error.start]:02X} is not valid UTF-8")


def _refusal(block: Block, line: int, fault: Fault) -> InputError:
    place = f"{block.file.path}, row {line}" if block.file.kind == "Parquet" else f"{block.file.path}:{line}"
    return InputError(
        f"{place}: {fault.problem.rstrip('.')}. To skip and count such records, pass --skip-bad."
    )


def nothing_to_train_on(held_out: int, skipped: dict[str, int]) -> InputError:
    if held_out:
        return InputError("Every document was held out. Add documents, or lower --held-out.")
    return InputError(f"The inputs hold no documents.{describe_skips(skipped)}")


def describe_skips(skipped: dict[str, int]) -> str:
    counts = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))
    return f" Skipped: {counts}." if skipped else ""
