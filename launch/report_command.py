"""`normstack report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs or of sweeps.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or an earlier report's.")],
) -> None:
    """Compare runs on one HTML page, with figures and CSV files beside it."""
    from normstack.analysis.report.page import PAGE, write_report

    out = out.expanduser()
    comparison = write_report([run.expanduser() for run in runs], out)
    for warning in comparison.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    print(f"The report is {(out / PAGE).absolute().as_uri()}")
