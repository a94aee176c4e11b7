"""Writes the report: `index.html`, which holds everything, and each figure and table as a file."""

import base64
import json
import math
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import matplotlib.style
from jinja2 import Environment, StrictUndefined

from normstack.analysis.report import block_figures, loss_figures, tables
from normstack.analysis.report.block_figures import HEAT_MAP_MEASURES, Inside
from normstack.analysis.report.comparison import Comparison, grouped
from normstack.analysis.report.runs import read_runs
from normstack.analysis.report.style import MOST_IN_A_FIGURE, SETTINGS, Exhibit
from normstack.configs.errors import InputError

FORMAT_VERSION = 1
PAGE, CONTENTS = "index.html", "report.json"
DOTS_PER_INCH = 110

Item = TypeVar("Item")


def write_report(paths: Sequence[Path], out: Path) -> Comparison:
    try:
        earlier = _earlier_report(out)
        comparison = Comparison(*read_runs(paths))
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="normstack-report-") as folder:
            with matplotlib.style.context(["default", SETTINGS]):
                _write_files(comparison, Path(folder))
            _replace(earlier, sorted(Path(folder).iterdir()), out)
    except OSError as error:
        raise InputError(f"--out: cannot write {error.filename or out}: {error.strerror}.") from error
    return comparison


def _earlier_report(out: Path) -> set[str]:
    """The files that an earlier report left in `out`. Only those may be replaced."""
    if not out.exists() or not any(out.iterdir()):
        return set()
    try:
        return {Path(name).name for name in json.loads((out / CONTENTS).read_bytes())["normstack_files"]}
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise InputError(f"--out: {out} holds files, but no report. Name a new or empty folder.") from None


def _replace(earlier: set[str], drafts: list[Path], out: Path) -> None:
    names = {draft.name for draft in drafts}
    if foreign := [name for name in sorted(names - earlier) if (out / name).exists()]:
        raise InputError(f"--out: {out / foreign[0]} is not from a report, and would be replaced. Move it.")

    def list_files(listed: set[str]) -> None:
        (out / CONTENTS).write_text(json.dumps({"format": FORMAT_VERSION, "normstack_files": sorted(listed)}))

    list_files(earlier | names)  # first, so that an interrupted report can be replaced too
    for name in earlier:
        (out / name).unlink(missing_ok=True)
    for draft in drafts:
        (out / draft.name).write_bytes(draft.read_bytes())
    list_files(names)


def _write_files(comparison: Comparison, folder: Path) -> None:
    sections: dict[str, list[dict[str, str]]] = {}
    depth_rows: list[Iterator[tables.Row]] = []
    for heading, suffix, exhibit in _exhibits(comparison, depth_rows):
        path = folder / f"{exhibit.name}{suffix}.png"
        exhibit.figure.savefig(path, dpi=DOTS_PER_INCH)
        exhibit.figure.set_layout_engine("none")  # the layout takes most of the time, and is now known
        exhibit.figure.savefig(path.with_suffix(".pdf"))
        png = base64.b64encode(path.read_bytes()).decode()
        sections.setdefault(heading, []).append(
            {"title": exhibit.title, "caption": exhibit.caption, "png": png}
        )
    shown = {
        "best": list(tables.best_rows(comparison)),
        "max_lr": list(tables.limit_rows(comparison)),
        "runs": list(tables.run_rows(comparison)),
    }
    for name, rows in (
        shown | {"curves": tables.curve_rows(comparison), "depth": chain(*depth_rows)}
    ).items():
        tables.write_csv(folder / f"{name}.csv", rows)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["cell"] = _cell
    page = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        sections=sections,
        usual_values=comparison.usual_values,
        usual_in_ramps=comparison.usual_in_ramps,
        warnings=comparison.warnings(),
        outcomes=grouped(comparison.runs, comparison.outcome),
        tests={str(run.max_lr_test): run.max_lr_test for run in comparison.ramps}.values(),
        **shown,
    )
    (folder / PAGE).write_text(page, encoding="utf-8", errors="replace")


def _exhibits(
    comparison: Comparison, depth_rows: list[Iterator[tables.Row]]
) -> Iterator[tuple[str, str, Exhibit]]:
    """With each one's heading, and the end of its file's name. Adds each shown run to `depth_rows`."""
    series = [
        found for found in grouped(comparison.variants, lambda one: one.label).values() if len(found) > 1
    ]
    for part, some in _parts(series):
        yield "All depths", part, loss_figures.against_depth(some, comparison)
    for layers, at_depth in grouped(comparison.variants, lambda variant: variant.layers).items():
        for part, variants in _parts(at_depth):
            heading, suffix = f"{layers:,} blocks", f"-{layers}{part}"
            for draw in (loss_figures.ranking, loss_figures.best_curves, loss_figures.all_curves):
                yield heading, suffix, draw(variants, comparison)
            inside = {variant.label: Inside.of(variant.shown_run) for variant in variants}
            depth_rows += [tables.depth_rows(one.shown_run, inside[one.label].measures) for one in variants]
            # Dropping blocks is slow, so users do it for the run that they choose.
            dropped = {
                f"{one.label}, rate {run.config.optim.lr:g}, seed {run.config.run.seed}": (
                    run,
                    Inside.of(run),
                )
                for one in variants
                for run in one.runs
                if run.block_drop()
            }
            shown = [variant.shown_run for variant in variants]
            depth_rows += [
                tables.depth_rows(run, of.measures) for run, of in dropped.values() if run not in shown
            ]
            found = [
                block_figures.profiles(inside),
                *(block_figures.heat_maps(inside, name) for name in HEAT_MAP_MEASURES),
                block_figures.gates(inside),
                block_figures.block_drop({label: of for label, (_, of) in dropped.items()}),
            ]
            yield from ((heading, suffix, exhibit) for exhibit in found if exhibit)
    for part, runs in _parts(comparison.ramps):
        yield "Rising rate", part, loss_figures.ramps(runs, comparison)


def _parts(items: Sequence[Item]) -> Iterator[tuple[str, Sequence[Item]]]:
    for number, start in enumerate(range(0, len(items), MOST_IN_A_FIGURE), start=1):
        yield f"-part{number}" if number > 1 else "", items[start : start + MOST_IN_A_FIGURE]


def _cell(value: Any, column: str) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, float):
        return f"{value:.3g}" if re.search(r"\blr$|_lr$", column) else f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) and column != "seed" else str(value)
