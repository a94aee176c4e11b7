"""Turns pydantic's report into one sentence that names the key and a remedy."""

import re
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from normstack.configs.errors import SettingError, suggest
from normstack.configs.schema import Config


def section_type(annotation: Any) -> type[BaseModel] | None:
    """The section that a field holds, directly or as the items of a list."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def explain(report: ValidationError, schema: type[BaseModel] = Config) -> SettingError:
    # A misspelt key also leaves the right one missing, and is the more useful of the two to name.
    error = min(report.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path = [str(part) for part in error["loc"]]
    if path[:2] == ["model", "constants"]:
        path = path[:3]
    given, context = error["input"], error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden":
            problem = f"no such setting. {_suggest_key(path, schema)}"
        case "literal_error":
            problem = (
                f"{given!r} is not offered. {suggest(str(given), re.findall(_QUOTED, context['expected']))}"
            )
        case "value_error":
            problem = str(context["error"])
        case "missing":
            problem = "is required."
        case "model_type" | "dict_type":
            problem = f"expected `key: value` pairs, not {given!r}."
        case _:
            expected = error["msg"].removeprefix("Input ").split(", unable")[0]
            problem = f"{expected}, not {'empty' if given is None else repr(given)}."
    return SettingError(".".join(path), problem)


_QUOTED = r"'([^']*)'"


def _suggest_key(path: list[str], schema: type[BaseModel]) -> str:
    wrong = path[-1]
    if wrong.partition(".")[0] in Config.model_fields and "." in wrong:
        return "In a file, nest the key under its section; dots are for the command line."
    section = schema
    for key in path[:-1]:
        if key in section.model_fields:
            section = section_type(section.model_fields[key].annotation) or section
    for name, field in Config.model_fields.items():
        other = section_type(field.annotation)
        if other and wrong in other.model_fields:
            return f"Did you mean '{name}.{wrong}'?"
    return suggest(wrong, [*section.model_fields, *(["extends"] if section is Config else [])])
