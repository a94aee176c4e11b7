"""Which changes to the settings a run may take when it resumes or branches. Imports no torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from normstack.configs.errors import SettingError
from normstack.configs.loader import resolved_settings
from normstack.configs.schema import Config, OptimConfig
from normstack.data_pipeline.corpus import Corpus
from normstack.parallel.checkpoint_folder import (
    MANIFEST,
    DamagedCheckpointError,
    checkpoints_in,
    read_manifest,
)
from normstack.training.run_folder import RunFolder

MODEL_KEYS = ("model.", "optim.name")
SAMPLE_KEYS = ("run.seed", "data.seq_len")
DATA_KEYS = (*SAMPLE_KEYS, "data.mask_documents", "data.eos_id", "train.global_batch")
TRAINING_KEYS = ("optim.", "stability.", "train.steps", "train.precision")
IMPORTED_FROM = "imported_from"
"""In the manifest of a checkpoint that has only weights, and no optimizer, data or state."""


def describe_run(config: Config, corpus: Corpus) -> dict[str, Any]:
    """What a checkpoint says about the run that wrote it."""
    return {
        "config": resolved_settings(config),
        "vocab_size": corpus.vocab_size,
        "eos_id": corpus.eos_id,
        "tokenizer": corpus.identity.get("tokenizer"),
        "corpus": corpus.identity,
    }


def check_continuation(config: Config, corpus: Corpus | None) -> None:
    """The quick check before any rank starts. Without a corpus, only the settings are compared."""
    folder = RunFolder(config.run.dir)
    folder.check()
    own = checkpoints_in(folder.checkpoints)
    for checkpoint in reversed(own.values()):
        with suppress(DamagedCheckpointError):
            return check_resume(config, corpus, read_manifest(checkpoint))
    if config.run.start_from and not own:
        check_branch(config, corpus, read_manifest(_as_checkpoint(config.run.start_from)))
    return None


def check_resume(config: Config, corpus: Corpus | None, manifest: dict[str, Any]) -> None:
    if IMPORTED_FROM in manifest:
        raise SettingError("run.dir", f"{config.run.dir} holds an imported model. Choose another folder.")
    branch = f"run.start_from={config.run.dir}/checkpoints/step-{manifest['step']}"
    remedy = f"Set another run.dir for a new run; with the same model, {branch} branches from this one."
    if changed := changes(config, manifest, MODEL_KEYS + DATA_KEYS):
        problem = f"{config.run.dir} holds a run that this would change: {', '.join(changed.values())}."
        raise SettingError(next(iter(changed)), f"{problem} {remedy}")
    if corpus and (corpus.identity != manifest["corpus"] or corpus.vocab_size != manifest["vocab_size"]):
        before, now = manifest["config"]["data"], resolved_settings(config)["data"]
        problem = f"the tokens, tokenizer or weights differ from those that {config.run.dir} was trained on"
        raise SettingError("data.sources", f"{problem}: {_sources(before)} -> {_sources(now)}. {remedy}")


def check_branch(config: Config, corpus: Corpus | None, manifest: dict[str, Any]) -> None:
    if changed := changes(config, manifest, MODEL_KEYS):
        raise SettingError(
            "run.start_from", f"that checkpoint holds another model: {', '.join(changed.values())}."
        )
    if config.train.steps <= (step := manifest["step"]):
        problem = (
            f"counts the {step:,} steps that {config.run.start_from} has behind it. Give more than that."
        )
        raise SettingError("train.steps", problem)
    if corpus:
        now = describe_run(config, corpus)
        tokenizers = {now["tokenizer"], manifest["tokenizer"]} - {None}
        if now["vocab_size"] != manifest["vocab_size"] or len(tokenizers) > 1:
            raise SettingError(
                "data.sources",
                f"{config.run.start_from} was trained with another tokenizer. Prepare the data with "
                "`--tokenizer FOLDER`, naming the folder that holds those checkpoints.",
            )


def has_same_samples(config: Config, corpus: Corpus, manifest: dict[str, Any]) -> bool:
    return corpus.identity == manifest["corpus"] and not changes(config, manifest, SAMPLE_KEYS)


def changes(config: Config, manifest: dict[str, Any], prefixes: tuple[str, ...]) -> dict[str, str]:
    """`key: old -> new` by key. An optimizer's setting that the checkpoint predates had its default."""
    found, saved = {}, manifest["config"]
    if "optim" in saved:
        saved = saved | {"optim": OptimConfig().model_dump(mode="json") | saved["optim"]}
    for section, settings in resolved_settings(config).items():
        for name, now in settings.items() if isinstance(settings, dict) else ():
            key, before = f"{section}.{name}", saved.get(section, {}).get(name, now)
            if key.startswith(prefixes) and before != now:
                found[key] = f"{key} {before} -> {now}"
    return found


def _sources(data: dict[str, Any]) -> str:
    return " + ".join(f"{source['weight']:g} x {source['path']}" for source in data["sources"])


def _as_checkpoint(path: Path) -> Path:
    if (path / MANIFEST).is_file():
        return path
    inside = [*checkpoints_in(path).values(), *checkpoints_in(RunFolder(path).checkpoints).values()]
    hint = f"Name one, such as {inside[-1]}." if inside else "Name a run's checkpoints/step-N folder."
    raise SettingError("run.start_from", f"{path} is not a checkpoint. {hint}")
