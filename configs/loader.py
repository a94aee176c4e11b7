"""From a preset or YAML file, what it extends and the overrides, to a checked `Config`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from io import StringIO
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML

from normstack.configs.document import Document, parse_value, read_document
from normstack.configs.errors import InputError, SettingError, suggest
from normstack.configs.explain import explain
from normstack.configs.schema import Config
from normstack.configs.values import fold_name

PRESETS = Path(__file__).parent / "presets"
MAX_EXTENDS = 32


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def open_config(source: str, overrides: Sequence[str] = ()) -> AbstractContextManager[Config]:
    """Load a config. A `SettingError` raised inside the block gains the place that set the key."""
    return open_document(read_settings(_locate(source, Path(), "CONFIG"), overrides), source)


def read_settings(path: Path, overrides: Sequence[str]) -> Document:
    """A file, what it extends and the overrides, merged but not yet checked."""
    document = Document({"run": {"dir": f"runs/{path.stem}"}})
    document.update(_read_with_bases(path, ()))
    for override in overrides:
        _apply(override, document)
    return document


@contextmanager
def open_document(document: Document, source: str) -> Iterator[Config]:
    with naming_origins(document, source):
        try:
            config = Config.model_validate({k: v for k, v in document.tree.items() if v is not None})
        except ValidationError as error:
            raise explain(error) from error
        yield config


@contextmanager
def naming_origins(document: Document, source: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise InputError(f"{document.origin(error.key) or source}: {error}") from error


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    with open_config(source, overrides) as config:
        return config


def resolved_settings(config: Config) -> dict[str, Any]:
    """Every setting as plain data, with the derived sizes filled in."""
    settings = config.model_dump(mode="json")
    settings["model"].update(kv_heads=config.model.key_heads, ffn_width=config.model.inner_width)
    return settings


def to_yaml(config: Config) -> str:
    text = StringIO()
    YAML().dump(resolved_settings(config), text)
    return text.getvalue()


def _locate(source: str, folder: Path, asked_by: str) -> Path:
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path
    if fold_name(source) in preset_names():
        return PRESETS / f"{fold_name(source)}.yaml"
    raise InputError(
        f"{asked_by}: '{source}' is neither a file nor a preset. {suggest(source, preset_names())}"
    )


def _read_with_bases(path: Path, extended_by: tuple[Path, ...]) -> Document:
    chain = (*extended_by, path.resolve())
    if chain[-1] in extended_by:
        raise InputError(f"{path}: extends: forms a cycle: {' -> '.join(link.name for link in chain)}.")
    if len(chain) > MAX_EXTENDS:
        raise InputError(f"{path}: extends: a chain may have {MAX_EXTENDS} files at most.")
    document = read_document(path)
    _anchor_plugins(document.tree, path.parent)
    base = document.tree.pop("extends", None)
    if base is None:
        return document
    place = f"{document.origin('extends')}: extends"
    if not isinstance(base, str):
        raise InputError(f"{place}: give one preset or path.")
    merged = _read_with_bases(_locate(base, path.parent, place), chain)
    merged.update(document)
    return merged


def _anchor_plugins(tree: dict[str, Any], folder: Path) -> None:
    """A plug-in file is found from the config that names it, wherever the run starts."""

    def anchor(plugin: Any) -> Any:
        is_file = isinstance(plugin, str) and plugin.endswith(".py")
        return str((folder / Path(plugin).expanduser()).absolute()) if is_file else plugin

    plugins = tree.get("plugins")
    if plugins is not None:
        tree["plugins"] = [anchor(plugin) for plugin in (plugins if isinstance(plugins, list) else [plugins])]


def _apply(override: str, document: Document) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise InputError(f"command line: '{override}' is not an override. Write it as section.key=value.")
    keys = [fold_name(key) for key in dotted.split(".")]
    dotted = ".".join(keys)
    if keys[0] == "extends":
        raise InputError("command line: extends: can be set only in a file.")
    node: Any = document.tree
    for depth, key in enumerate(keys, start=1):
        if isinstance(node, list) and not (key.isdecimal() and int(key) < len(node)):
            raise InputError(f"command line: {dotted}: the list has positions 0 to {len(node) - 1}.")
        slot = int(key) if isinstance(node, list) else key
        if depth == len(keys):
            node[slot] = parse_value(text, f"command line: {dotted}")
        elif not isinstance(node[slot] if isinstance(node, list) else node.get(slot), dict | list):
            node[slot] = {}
        node = node[slot]
    _anchor_plugins(document.tree, Path())
    document.origins = {k: v for k, v in document.origins.items() if not k.startswith(f"{dotted}.")}
    for depth in range(1, len(keys)):
        document.origins.setdefault(".".join(keys[:depth]), "command line")
    document.origins[dotted] = "command line"
