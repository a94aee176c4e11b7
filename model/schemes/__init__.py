"""Finds schemes by name. Imports no torch, so that a misspelt name is refused at once."""

from __future__ import annotations

import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from normstack.configs.errors import SettingError, suggest
from normstack.configs.schema import ModelConfig

if TYPE_CHECKING:
    from normstack.model.schemes.base import Scheme

BUILT_IN = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")


def scheme_names(plugins: Sequence[str] = ()) -> list[str]:
    """The built-in schemes, and those that `plugins` register."""
    for plugin in plugins:
        _load_plugin(plugin)
    return sorted(_registry() if plugins else BUILT_IN)


def check_scheme(model: ModelConfig, plugins: Sequence[str] = ()) -> None:
    names = scheme_names(plugins)
    if model.scheme not in names:
        raise SettingError("model.scheme", f"'{model.scheme}' is not offered. {suggest(model.scheme, names)}")
    if model.constants:
        create_scheme(model)


def create_scheme(model: ModelConfig) -> Scheme:
    if model.scheme in BUILT_IN:
        importlib.import_module(f"{__name__}.{model.scheme}")
    scheme = _registry()[model.scheme](model.layers, model.width)
    for name, value in model.constants.items():
        key = f"model.constants.{name}"
        if name not in scheme.constants:
            raise SettingError(key, f"{model.scheme} has no such constant. {suggest(name, scheme.constants)}")
        is_switch = isinstance(scheme.constants[name], bool)
        if is_switch and value not in (0, 1):
            raise SettingError(key, f"should be true or false, not {value}.")
        if not is_switch and (isinstance(value, bool) or value < 0):
            raise SettingError(key, f"should be a number, 0 or more, not {value}.")
        scheme.constants[name] = bool(value) if is_switch else value
    return scheme


def _registry() -> dict[str, type[Scheme]]:
    from normstack.model.schemes.base import REGISTRY

    return REGISTRY


@cache
def _load_plugin(plugin: str) -> None:
    for name in BUILT_IN:  # so that a plug-in cannot take a built-in name unnoticed
        importlib.import_module(f"{__name__}.{name}")
    try:
        if spec := plugin.endswith(".py") and importlib.util.spec_from_file_location(
            f"normstack_plugin_{Path(plugin).stem}", plugin
        ):
            assert spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            importlib.import_module(plugin)
    except Exception as error:
        raise SettingError("plugins", f"cannot load {plugin}: {type(error).__name__}: {error}") from error
