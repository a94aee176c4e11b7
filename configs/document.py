"""YAML as a tree of text, with the line that each value came from.

Scalars stay text, so `12:00:00`, `007` and `1e-4` reach the schema as they were typed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from normstack.configs.errors import InputError
from normstack.configs.values import fold_name

MAX_BYTES = 2**18
MAX_VALUES = 20_000
MAX_NESTING = 16


@dataclass
class Document:
    """Nested settings, and where each dotted key was set."""

    tree: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)

    def origin(self, key: str) -> str | None:
        """Where `key`, or else the nearest key above it, was set."""
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins.get(key)

    def update(self, other: "Document") -> None:
        _merge(self.tree, other.tree)
        self.origins.update(other.origins)


def read_document(path: Path) -> Document:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is larger than the {MAX_BYTES // 1024} KiB that a config may have.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error
    reader = _Reader(str(path))
    tree = reader.parse(text) or {}
    if not isinstance(tree, dict):
        raise InputError(f"{path}: expected sections such as `model:` and `train:`.")
    return Document(tree, reader.origins)


def parse_value(text: str, key: str) -> Any:
    """The right side of `key=value`: YAML if it is a list, a mapping or null, and otherwise text."""
    if text.lstrip().startswith(("[", "{")) or text == "null":
        return _Reader(key).parse(text)
    return text


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            _merge(base[key], value)
        elif not (value is None and isinstance(base.get(key), dict)):  # an emptied section changes nothing
            base[key] = value


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.origins: dict[str, str] = {}
        self.values = 0

    def parse(self, text: str) -> Any:
        try:
            root = YAML(typ="safe", pure=True).compose(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{self.source}:{mark.line + 1}" if mark else self.source
            raise InputError(f"{place}: not valid YAML: {getattr(error, 'problem', error)}.") from error
        except RecursionError:
            raise InputError(f"{self.source}: is nested more than {MAX_NESTING} deep.") from None
        return None if root is None else self._convert(root, ())

    def _place(self, node: Node) -> str:
        return f"{self.source}:{node.start_mark.line + 1}"

    def _convert(self, node: Node, path: tuple[str, ...]) -> Any:
        self.values += 1
        if len(path) > MAX_NESTING or self.values > MAX_VALUES:
            raise InputError(
                f"{self._place(node)}: a config may be nested {MAX_NESTING} deep "
                f"and hold {MAX_VALUES:,} values, with aliases expanded."
            )
        if isinstance(node, ScalarNode):
            return None if str(node.tag).endswith(":null") else node.value
        children = {}
        for key, place, child in self._children(node):
            dotted = ".".join((*path, key))
            if key in children:
                raise InputError(f"{place}: {dotted}: is already set at {self.origins[dotted]}. Keep one.")
            self.origins[dotted] = place
            children[key] = self._convert(child, (*path, key))
        return children if isinstance(node, MappingNode) else list(children.values())

    def _children(self, node: Node) -> Iterator[tuple[str, str, Node]]:
        for position, item in enumerate(node.value):
            if isinstance(node, SequenceNode):
                yield str(position), self._place(item), item
            elif isinstance(item[0], ScalarNode):
                yield fold_name(item[0].value), self._place(item[0]), item[1]
            else:
                raise InputError(f"{self._place(item[0])}: a key must be a plain name.")
