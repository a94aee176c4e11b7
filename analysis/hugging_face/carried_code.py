"""Copies source files into an export: those given and all that they import, as one flat package."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

from normstack.configs.errors import InputError

AVAILABLE = {"torch", "transformers", *sys.stdlib_module_names}
Import = ast.Import | ast.ImportFrom


def carried_files(entry: str, others: list[str]) -> dict[str, str]:
    """Source by file name, for these loaded modules. The entry's file imports all the rest."""
    sources: dict[str, str] = {}
    for module in (entry, *others):
        _carry(module, sources)
    # transformers finds a model's files by searching for this form of import.
    listing = "".join(f"from .{flat_name(name)} import __doc__ as _\n" for name in sources if name != entry)
    sources[entry] += f"\n\n# Every file of this model. Importing a scheme's file registers it.\n{listing}"
    return {f"{flat_name(module)}.py": source for module, source in sources.items()}


def flat_name(module: str) -> str:
    name = module.removeprefix("normstack.analysis.hugging_face.").removeprefix("normstack.")
    return re.sub(r"\W", "_", name)


def _carry(module: str, sources: dict[str, str]) -> None:
    if module in sources:
        return
    sources[module] = ""
    path = _path(module)
    text = importlib.util.decode_source(path.read_bytes())
    tree = ast.parse(text)
    lines = text.encode().splitlines(keepends=True)  # ast counts columns in bytes
    imports = [node for node in ast.walk(tree) if isinstance(node, Import)]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        before = dict(sources)
        try:
            statement = "; ".join(_rewritten(node, alias, path, sources) for alias in _parts(node))
        except InputError:
            if node in tree.body:
                raise
            # Not at the top level: a fused kernel or a type, which an export never asks for.
            sources.clear()
            sources.update(before)
            statement = "raise ImportError('this part is not exported')"
        last = node.end_lineno or node.lineno
        head, tail = lines[node.lineno - 1][: node.col_offset], lines[last - 1][node.end_col_offset :]
        lines[node.lineno - 1 : last] = [head + statement.encode() + tail]
    sources[module] = b"".join(lines).decode()


def _parts(node: Import) -> list[list[ast.alias]]:
    """The names in groups that each come from one file."""
    is_one_file = isinstance(node, ast.ImportFrom) and not any(
        _is_our_module(f"{node.module}.{alias.name}") for alias in node.names
    )
    return [node.names] if is_one_file else [[alias] for alias in node.names]


def _rewritten(node: Import, aliases: list[ast.alias], path: Path, sources: dict[str, str]) -> str:
    first, names = aliases[0], ", ".join(map(ast.unparse, aliases))
    is_from = isinstance(node, ast.ImportFrom)
    module = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else first.name
    if module.partition(".")[0] in AVAILABLE:
        return f"from {module} import {names}" if is_from else f"import {names}"
    if not _is_our_module(module) or not (is_from or first.asname):
        raise InputError(
            f"{path}:{node.lineno}: cannot export `{ast.unparse(node)}`. An exported scheme may use torch, "
            "the standard library and `from normstack.model.schemes.NAME import ...`."
        )
    whole = f"{module}.{first.name}" if is_from else module
    if _is_our_module(whole):
        _carry(whole, sources)
        return f"from . import {flat_name(whole)} as {first.asname or first.name}"
    _carry(module, sources)
    return f"from .{flat_name(module)} import {names}"


def _is_our_module(name: str) -> bool:
    return name.partition(".")[0] == "normstack" and _path(name).is_file()


def _path(module: str) -> Path:
    """Found without importing: a fused kernel's file needs Triton."""
    package, *parts = module.split(".")
    if package != "normstack":
        return Path(sys.modules[module].__file__ or "")
    path = Path(sys.modules[package].__file__ or "").parent.joinpath(*parts)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
