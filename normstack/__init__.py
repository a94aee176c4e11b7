"""Pretraining for very deep language models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normstack.analysis.models import build_model, load_run
    from normstack.model.norm_modules import LayerNorm, RMSNorm

__version__ = "0.1.0"
__all__ = ["LayerNorm", "RMSNorm", "build_model", "load_run"]

# Imported on first use: torch takes seconds, and setup.py runs this file before anything is installed.
_HOMES = {
    "LayerNorm": "model.norm_modules",
    "RMSNorm": "model.norm_modules",
    "build_model": "analysis.models",
    "load_run": "analysis.models",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'normstack' has no attribute '{name}'")
    return getattr(import_module(f"normstack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
