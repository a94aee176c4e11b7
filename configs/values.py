"""Kinds of value in a config. Scalars arrive as text, and the setting's type says what they mean."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

BUILTIN_PREFIX = "builtin:"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, validate_default=True
    )


def fold_name(value: Any) -> Any:
    """`Mix-LN` and `mix_ln` are one name."""
    return re.sub(r"[-\s]+", "_", value.strip().lower()) if isinstance(value, str) else value


def _read_exponent(value: Any) -> Any:
    is_exponent = isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d{1,2}", value)
    return float(value) if is_exponent else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _absolute(path: Any) -> Any:
    if not isinstance(path, str | Path):
        return path
    if not str(path).strip():
        raise ValueError("is empty. Give a path.")
    return Path(path).expanduser().absolute()


def _absolute_unless_builtin(path: str) -> str:
    return path.lower() if path.lower().startswith(BUILTIN_PREFIX) else str(_absolute(path))


AnyCase = BeforeValidator(fold_name)
OneOrMany = BeforeValidator(_as_list)

Whole = Annotated[int, BeforeValidator(_read_exponent), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_read_exponent), Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
AbsolutePath = Annotated[Path, BeforeValidator(_absolute)]
DataPath = Annotated[str, AfterValidator(_absolute_unless_builtin)]
