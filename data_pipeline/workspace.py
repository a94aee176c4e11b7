"""An output folder on its way from empty to finished. Its methods are called with its lock held."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from normstack.configs.errors import InputError
from normstack.data_pipeline.durable import write_whole
from normstack.data_pipeline.inputs import InputFile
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


class Workspace:
    def __init__(self, out: Path, recipe: Recipe) -> None:
        self.out, self.recipe = out, recipe
        self.folder = out / UNFINISHED_NAME
        self._recipe_file = self.folder / "recipe.json"

    def finished(self) -> Manifest | None:
        if not (self.out / MANIFEST_NAME).exists():
            return None
        manifest = Manifest.read(self.out)
        self._require_recipe(manifest.recipe, "finished")
        return manifest

    def claim(self) -> None:
        """Begin or rejoin the work. Nobody's files and no saved tokens are overwritten."""
        if self._recipe_file.exists():
            earlier = Recipe.model_validate_json(self._recipe_file.read_bytes())
            if earlier == self.recipe:
                return
            if any(self.folder.glob(f"*{STATE_SUFFIX}")):
                self._require_recipe(earlier, "unfinished")
            shutil.rmtree(self.folder)
        for entry in sorted(self.out.rglob("*")) if self.folder.exists() else self.out.iterdir():
            if entry.name[0] != "." and entry != self.folder and entry.suffix != ".draft":
                raise InputError(f"{self.out} already holds {entry.name}. Give --out a new or empty folder.")
        self.folder.mkdir(exist_ok=True)
        write_whole(self._recipe_file, self.recipe.model_dump_json().encode())

    def saved_tokenizer(self) -> Tokenizer | None:
        # The config is written second, so it vouches for both files.
        return load_tokenizer(self.folder) if (self.folder / CONFIG_NAME).exists() else None

    def save_tokenizer(self, tokenizer: Tokenizer, folder: Path) -> None:
        for name, content in tokenizer.files().items():
            write_whole(folder / name, content)

    def part(self, number: int) -> Part:
        return Part(self.folder, number, self.recipe.parts)

    def finish(self, tokenizer: Tokenizer, files: Sequence[InputFile]) -> Manifest | None:
        """Publish the output if every part is there."""
        parts = [self.part(number) for number in range(self.recipe.parts)]
        if not all(part.state.is_finished for part in parts):
            return None
        skipped = dict(sorted(sum((Counter(part.state.skipped) for part in parts), Counter()).items()))
        if not any(part.state.counts["train"].documents for part in parts):
            shutil.rmtree(self.folder)
            raise nothing_to_train_on(sum(p.state.counts["validation"].documents for p in parts), skipped)
        manifest = Manifest(
            tokenizer=tokenizer.record,
            splits={split: self._publish(split, parts, tokenizer.dtype.itemsize) for split in SPLITS},
            skipped=skipped,
            input_files=len(files),
            input_bytes=sum(file.size for file in files),
            recipe=self.recipe,
        )
        self.save_tokenizer(tokenizer, self.out)
        write_whole(self.out / MANIFEST_NAME, manifest.model_dump_json(indent=2).encode() + b"\n")
        shutil.rmtree(self.folder)
        return manifest

    def _publish(self, split: Split, parts: list[Part], token_bytes: int) -> SplitRecord:
        total, prefixes = Counts(), []
        for part in parts:
            if part.state.counts[split].documents:  # Megatron cannot open an empty pair.
                total = total.followed_by(part.state.counts[split], token_bytes)
                prefixes.append(part.publish(split, self.out))
        return SplitRecord(**total.model_dump(), files=prefixes)

    def _require_recipe(self, earlier: Recipe, stage: str) -> None:
        changed = [name for name, value in earlier if value != getattr(self.recipe, name)]
        if changed:
            names = {"inputs": "input files (paths, sizes or times)", "eos_id": "--eos-token"}
            shown = ", ".join(names.get(name, "--" + name.replace("_", "-")) for name in changed)
            raise InputError(
                f"{self.out} holds {stage} output of a command that differs in: {shown}. "
                "Delete that folder to start again, or choose another --out."
            )


def nothing_to_train_on(held_out: int, skipped: dict[str, int]) -> InputError:
    if held_out:
        return InputError("Every document was held out. Add documents, or lower --held-out.")
    return InputError(f"The inputs hold no documents.{describe_skips(skipped)}")


def describe_skips(skipped: dict[str, int]) -> str:
    counts = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))
    return f" Skipped: {counts}." if skipped else ""
