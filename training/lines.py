"""JSON Lines files with one line per step, as a run keeps them. Imports no torch."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def append_line(path: Path, line: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(_strict(line)) + "\n")


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A number that was not finite reads as None."""
    return (line for line, _ in _lines_and_ends(path))


def keep_lines_up_to(path: Path, step: int) -> None:
    path.touch()
    os.truncate(path, max((end for line, end in _lines_and_ends(path) if line["step"] <= step), default=0))


def _lines_and_ends(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    with path.open("rb") as file:
        end = 0
        for text in file:
            end += len(text)
            try:
                line = json.loads(text)
            except ValueError:
                continue  # blank, or torn by a kill
            yield line, end


def _strict(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
