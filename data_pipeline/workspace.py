"""An output folder on its way from empty to finished. Whoever changes it holds its lock."""

import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import BaseModel

from normstack.configs.durable import DRAFT_SUFFIX, write_whole
from normstack.configs.errors import InputError
from normstack.data_pipeline.documents import nothing_to_train_on
from normstack.data_pipeline.inputs import InputFile, describe_file, part_bounds, running_stamps
from normstack.data_pipeline.manifest import (
    MANIFEST_NAME,
    SPLITS,
    UNFINISHED_NAME,
    Counts,
    Manifest,
    Recipe,
    Split,
    SplitRecord,
)
from normstack.data_pipeline.part import STATE_SUFFIX, Part
from normstack.data_pipeline.tokenizer import CONFIG_NAME, Tokenizer, load_tokenizer

RECIPE_WORDS = {
    "paths": "the list of input files",
    "stamp": "the input files' sizes or times",
    "eos_id": "--eos-token",
}


class Plan(BaseModel, frozen=True):
    recipe: Recipe
    bounds: list[int]
    """Where each part's files begin. Saved, so that a repaired file's new size moves nothing."""


class Workspace:
    def __init__(self, out: Path, files: Sequence[InputFile], recipe: Recipe) -> None:
        self.out, self.files, self.recipe = out, files, recipe
        self.folder = out / UNFINISHED_NAME
        self._plan_file = self.folder / "plan.json"

    def finished(self) -> Manifest | None:
        if not (self.out / MANIFEST_NAME).exists():
            return None
        manifest = Manifest.read(self.out)
        self._require_recipe(manifest.recipe, "finished")
        return manifest

    def claim(self) -> None:
        """Begin or rejoin the work. Nobody's files and no saved tokens are overwritten."""
        plan = Plan(recipe=self.recipe, bounds=part_bounds(self.files, self.recipe.parts))
        if not self._plan_file.exists():
            self._require_empty()
        elif any(self.folder.glob(f"*{STATE_SUFFIX}")):
            earlier = self._plan()
            # Both remedies for bad input keep the work: skipping, and a repair unless it would have
            # changed the tokenizer.
            remedies = {"skip_bad": self.recipe.skip_bad, "stamp": self.recipe.vocab_size is None}
            self._require_recipe(earlier.recipe, "unfinished", [name for name in remedies if remedies[name]])
            plan = Plan(recipe=self.recipe, bounds=earlier.bounds)
        elif self._plan().recipe != self.recipe:
            for entry in set(self.folder.iterdir()) - {self._plan_file}:
                entry.unlink()
        self.folder.mkdir(exist_ok=True)
        write_whole(self._plan_file, plan.model_dump_json().encode())

    def saved_tokenizer(self) -> Tokenizer | None:
        # The config is written second, so it vouches for both files.
        return load_tokenizer(self.folder) if (self.folder / CONFIG_NAME).exists() else None

    def part(self, number: int) -> Part:
        return self._part(number, self.files, self._plan())

    def finish(self, tokenizer: Tokenizer) -> Manifest | None:
        """Publish the output if every part is there."""
        if (self.out / MANIFEST_NAME).exists():
            return Manifest.read(self.out)
        plan = self._plan()
        numbers = range(plan.recipe.parts)
        if not all(self._part(number, self.files, plan).state.is_finished for number in numbers):
            return None
        files = [describe_file(file.path) for file in self.files]
        parts = [self._part(number, files, plan) for number in numbers]
        if any(part.is_stale for part in parts):
            raise InputError(
                "An input file has changed since it was read. Once the inputs are complete, run the same "
                f"command again{' for every part' if len(parts) > 1 else ''}."
            )
        marks = [part.state.latest for part in parts]
        skipped = dict(sorted(sum((Counter(mark.skipped) for mark in marks), Counter()).items()))
        if not any(mark.counts["train"].documents for mark in marks):
            shutil.rmtree(self.folder)
            raise nothing_to_train_on(sum(mark.counts["validation"].documents for mark in marks), skipped)
        manifest = Manifest(
            tokenizer=tokenizer.record,
            splits={split: self._publish(split, parts, tokenizer.dtype.itemsize) for split in SPLITS},
            skipped=skipped,
            input_files=len(files),
            input_bytes=sum(file.size for file in files),
            recipe=plan.recipe.model_copy(update={"stamp": running_stamps(files)[-1]}),
        )
        tokenizer.save(self.out)
        write_whole(self.out / MANIFEST_NAME, manifest.model_dump_json(indent=2).encode() + b"\n")
        shutil.rmtree(self.folder)
        return manifest

    def _plan(self) -> Plan:
        return Plan.model_validate_json(self._plan_file.read_bytes())

    def _part(self, number: int, files: Sequence[InputFile], plan: Plan) -> Part:
        tag = f"-{number:05}" if plan.recipe.parts > 1 else ""
        return Part(self.folder, tag, files[plan.bounds[number] : plan.bounds[number + 1]])

    def _publish(self, split: Split, parts: list[Part], token_bytes: int) -> SplitRecord:
        total, prefixes = Counts(), []
        for part in parts:
            counts = part.state.latest.counts[split]
            if counts.documents:  # Megatron cannot open an empty pair.
                total = total.followed_by(counts, token_bytes)
                prefixes.append(part.publish(split, self.out))
        return SplitRecord(**total.model_dump(), files=prefixes)

    def _require_empty(self) -> None:
        for entry in (*self.out.iterdir(), *self.folder.glob("*")):
            if entry.name[0] != "." and entry != self.folder and entry.suffix != DRAFT_SUFFIX:
                raise InputError(f"{self.out} already holds {entry.name}. Give --out a new or empty folder.")

    def _require_recipe(self, earlier: Recipe, stage: str, may_differ: Collection[str] = ()) -> None:
        for name, value in earlier:
            if value != getattr(self.recipe, name) and name not in may_differ:
                raise InputError(
                    f"{self.out} holds {stage} output of a command that differs in "
                    f"{RECIPE_WORDS.get(name, '--' + name.replace('_', '-'))}. "
                    "Delete that folder to start again, or choose another --out."
                )
