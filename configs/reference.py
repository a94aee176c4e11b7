"""Prints docs/settings.md from the schema: `make docs`."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from normstack.configs.explain import section_type
from normstack.configs.schema import Config

INTRODUCTION = """# Settings

Generated from the schema by `make docs`. [Training](training.md#configs) says how files, `extends` and
overrides combine. An empty default means that the setting is unset.
"""
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
BOUNDS |= {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
TYPE_NAMES = {"boolean": "true, false", "string": "text", "array": "list", "object": "mapping"}


def settings_page() -> str:
    tables = [_table("Top level", "", Config)]
    for name, field in Config.model_fields.items():
        if section := section_type(field.annotation):
            tables.append(_table(name, f"{name}.", section))
    return "\n".join([INTRODUCTION, *tables])


def _table(title: str, prefix: str, section: type[BaseModel]) -> str:
    return "\n".join(
        [
            f"## {title}\n",
            "| Setting | Default | Values | Meaning |",
            "|---|---|---|---|",
            *_rows(prefix, section),
            "",
        ]
    )


def _rows(prefix: str, section: type[BaseModel]) -> Iterator[str]:
    for name, schema in section.model_json_schema()["properties"].items():
        field = section.model_fields[name]
        if field.description:
            default = schema.get("default")
            text = default if isinstance(default, str) else json.dumps(default)
            shown = "" if default in (None, [], {}) else f"`{text}`"
            meaning = " ".join(field.description.split())
            yield f"| `{prefix}{name}` | {shown} | {_values(schema)} | {meaning} |"
        if prefix and (item := section_type(field.annotation)):
            yield from _rows(f"{prefix}{name}.N.", item)


def _values(schema: dict[str, Any]) -> str:
    schema = schema | schema.get("anyOf", [{}])[0]
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    bounds = {sign: schema[key] for key, sign in BOUNDS.items() if key in schema}
    limits = ", ".join(
        f"{sign} {limit:,}" for sign, limit in sorted(bounds.items(), key=lambda bound: bound[1])
    )
    return f"{TYPE_NAMES.get(schema['type'], schema['type'])} {limits}".strip()


if __name__ == "__main__":
    print(settings_page(), end="")
