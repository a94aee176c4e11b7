"""`sweep.json`: which runs make up a sweep. `normstack sweep` writes it and the report reads it."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from normstack.configs.durable import write_whole
from normstack.configs.errors import InputError
from normstack.configs.sweep import MaxLrTest

FORMAT_VERSION = 1
RECORD_NAME = "sweep.json"


class SweepRecord(BaseModel):
    format: int = FORMAT_VERSION
    runs: list[Annotated[str, Field(pattern=r"^\w[^/]*$")]]
    max_lr_test: MaxLrTest | None = None

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord | None":
        path = folder / RECORD_NAME
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT_VERSION:
                raise InputError(
                    f"{path}: has format {stored['format']}, from a newer normstack. Upgrade it."
                )
            return cls.model_validate(stored)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path}: is not a sweep's record. Move it away, or name another folder."
            ) from error

    def write(self, folder: Path) -> None:
        self.read(folder)  # somebody else's file of that name must stay
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / RECORD_NAME, self.model_dump_json(indent=1))
        except OSError as error:
            raise InputError(f"run.dir: cannot write {folder}: {error.strerror}.") from error
