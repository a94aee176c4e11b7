"""A sweep file: a config with one more section, `sweep`, that says which settings vary."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from normstack.configs.document import Document
from normstack.configs.errors import InputError, SettingError, suggest
from normstack.configs.explain import explain
from normstack.configs.loader import naming_origins, open_document, read_settings
from normstack.configs.schema import MAX_PARAMETERS, Config, ModelConfig
from normstack.configs.values import Count, Fraction, OneOrMany, Positive, Section, fold_name

SWEEPS = Path(__file__).parent / "sweeps"
# Also the largest array that Slurm takes by default.
MAX_RUNS = 1000
NAMED_AXES = ("model.scheme", "model.layers", "optim.lr", "run.seed")
FIXED_SETTINGS = ("run.dir.", "plugins.", "extends.", "slurm.", "sweep.")
LONGEST_NAME = 120
LARGEST_PARAMETER_GAP = 0.02
VALIDATIONS_IN_RAMP = 50


class MaxLrTest(Section):
    """When a run under a rising rate has stopped learning. See docs/sweeps.md."""

    progress: Positive = 0.02
    patience: Fraction = Field(default=0.1, gt=0)
    lag: Positive = 1.0


class SweepConfig(Section):
    vary: Annotated[list[dict[str, Any]], OneOrMany] = Field(min_length=1)
    parameters: Count | None = Field(default=None, le=MAX_PARAMETERS)
    max_lr_test: MaxLrTest | None = None


class _SweepSection(Section):
    sweep: SweepConfig


@dataclass(frozen=True)
class Sweep:
    folder: Path
    settings: SweepConfig
    runs: list[Config]


def sweep_names() -> list[str]:
    return sorted(path.stem for path in SWEEPS.glob("*.yaml"))


def load_sweep(
    source: str,
    overrides: Sequence[str],
    vocab_size: Callable[[Config], int],
    check: Callable[[Config], None],
) -> Sweep:
    """`check` sees each run, and its `SettingError` gains the line at fault."""
    base = read_settings(_locate(source), overrides)
    with naming_origins(base, source):
        settings = _read_section(section := base.tree.pop("sweep", None))
        grids = [
            _axes(grid, f"sweep.vary.{number}" if isinstance(section["vary"], list) else "sweep.vary", base)
            for number, grid in enumerate(settings.vary)
        ]
        if (count := sum(math.prod(map(len, axes.values())) for axes in grids)) > MAX_RUNS:
            raise SettingError(
                "sweep.vary", f"gives {count:,} runs; the limit is {MAX_RUNS:,}. Split the sweep."
            )
    points = [dict(zip(axes, values, strict=True)) for axes in grids for values in product(*axes.values())]
    documents = [_with_point(base, point) for point in points]
    for document in documents:  # a typing error comes before any slow check
        with open_document(document, source) as config:
            _refuse_rescues(config)
            folder = config.run.dir
    runs: dict[str, Config] = {}
    for point, document in zip(points, documents, strict=True):
        with open_document(document, source) as config:
            name = _run_name(config, list(point))
            if settings.parameters:
                config.model = resized(config, settings.parameters, vocab_size(config))
            if settings.max_lr_test:
                _make_ramp(config)
            config.launch.procs = config.launch.procs or config.parallel.tensor * config.parallel.pipeline
            if runs.setdefault(config.model_dump_json(), config) is config:  # grids may overlap
                config.run.dir = folder / name
                check(config)
    return Sweep(folder, settings, list(runs.values()))


def matrix_parameters(model: ModelConfig, vocab_size: int) -> int:
    return model.layers * model.block_weights + (1 if model.tie_embeddings else 2) * vocab_size * model.width


def resized(config: Config, parameters: int, vocab_size: int) -> ModelConfig:
    """The model with as many heads of its size as come nearest, and an FFN that makes up the rest."""
    model, tensor = config.model, config.parallel.tensor
    group, ratio = model.heads // model.key_heads, model.inner_width / model.width

    def shaped(kv_heads: int, ffn_width: int | None = None) -> ModelConfig:
        width = kv_heads * group * model.head_size
        sizes = {"width": width, "heads": kv_heads * group, "kv_heads": kv_heads}
        return model.model_copy(update=sizes | {"ffn_width": ffn_width or math.ceil(ratio * width)})

    def excess(candidate: ModelConfig) -> int:
        return matrix_parameters(candidate, vocab_size) - parameters

    above = tensor
    while excess(shaped(above)) < 0:
        above += tensor
    near = min(shaped(above), shaped(max(tensor, above - tensor)), key=lambda found: abs(excess(found)))
    per_channel = excess(shaped(near.key_heads, 2)) - excess(shaped(near.key_heads, 1))
    channels = near.inner_width - excess(near) / per_channel
    unit = tensor * (8 if channels >= 512 * tensor else 1)  # GPUs want multiples of 8
    best = shaped(near.key_heads, max(unit, round(channels / unit) * unit))
    if best.inner_width < best.width or abs(excess(best)) > LARGEST_PARAMETER_GAP * parameters:
        raise SettingError(
            "sweep.parameters",
            f"{model.layers} blocks with heads of size {model.head_size} cannot have {parameters:,} "
            f"parameters; {parameters + excess(near):,} would fit. Change the count, or use smaller heads.",
        )
    return ModelConfig.model_validate(best.model_dump())


def _locate(source: str) -> Path:
    for path in (Path(source).expanduser(), SWEEPS / f"{Path(fold_name(source)).name}.yaml"):
        if path.is_file():
            return path
    raise InputError(
        f"SWEEP: '{source}' is neither a file nor a shipped sweep. {suggest(source, sweep_names())}"
    )


def _read_section(section: Any) -> SweepConfig:
    if section is None:
        raise SettingError(
            "sweep", "is missing. Add, for example, `sweep: {vary: {optim.lr: [1e-3, 3e-3]}}`."
        )
    if isinstance(section, dict) and (switch := fold_name(section.get("max_lr_test"))) in ("true", "false"):
        section["max_lr_test"] = {} if switch == "true" else None
    try:
        return _SweepSection.model_validate({"sweep": section}).sweep
    except ValidationError as error:
        raise explain(error, _SweepSection) from error


def _axes(grid: dict[str, Any], prefix: str, document: Document) -> dict[str, list[tuple[Any, str]]]:
    """Each setting's values, with the places where they were written."""
    axes = {}
    for key, given in _flattened(grid):
        values, entry = given if isinstance(given, list) else [given], f"{prefix}.{key}"
        if f"{key}.".startswith(FIXED_SETTINGS):
            raise SettingError(entry, "cannot vary. Set it outside the `sweep` section.")
        if key in Config.model_fields:
            raise SettingError(
                entry, f"list the values of a setting, as {key}.NAME, and not a whole section."
            )
        if not values or given is None:
            raise SettingError(entry, "has no values. List some, or leave it out.")
        axes[key] = [(value, document.origin(f"{entry}.{n}") or entry) for n, value in enumerate(values)]
    return axes


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from (
            _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )


def _with_point(base: Document, point: dict[str, tuple[Any, str]]) -> Document:
    document = deepcopy(base)
    for key, (value, place) in point.items():
        tree = deepcopy(value)
        for part in reversed(key.split(".")):
            tree = {part: tree}
        document.origins.setdefault(key.partition(".")[0], place)
        document.update(Document(tree, {key: place}))
    return document


def _refuse_rescues(config: Config) -> None:
    for name in ("skip_spikes", "rollbacks"):
        if getattr(config.stability, name):
            raise SettingError(
                f"stability.{name}",
                "would hide the instability that a sweep measures, and give runs different data. "
                f"Set it to {'0' if name == 'rollbacks' else 'null'}.",
            )


def _make_ramp(config: Config) -> None:
    config.optim.warmup_steps, config.optim.schedule = config.train.steps, "constant"
    config.train.eval_every = max(1, config.train.steps // VALIDATIONS_IN_RAMP)


def _run_name(config: Config, keys: list[str]) -> str:
    """The four usual axes are always named, so that adding one of them renames no run."""
    name = f"{config.model.scheme}-{config.model.layers}-lr{config.optim.lr}-seed{config.run.seed}"
    settings = config.model_dump(mode="json")
    values = dict(_flattened(settings)) | {"model.constants": config.model.constants}
    others = {key: values.get(key) for key in sorted(keys) if key not in NAMED_AXES}
    name += "".join(f"-{key.removeprefix('model.')}={value}" for key, value in others.items())
    if re.fullmatch(r"[\w.=+-]+", name, re.ASCII) and len(name) <= LONGEST_NAME:
        return name
    plain = re.sub(r"[^\w.=+-]+", "_", name, flags=re.ASCII)
    return f"{plain[:LONGEST_NAME]}-{sha256(ascii(name).encode()).hexdigest()[:8]}"
