"""The `normstack` command. Each command imports its libraries only when it runs."""

import signal
import sys
from typing import Annotated

import typer

from normstack import __version__
from normstack.configs.errors import ExitStatus, InputError, RunError
from normstack.configs.messages import say_aside
from normstack.launch.bench_command import bench
from normstack.launch.model_commands import evaluate, export, generate, import_model
from normstack.launch.placement import external_placement
from normstack.launch.plan_command import plan
from normstack.launch.prepare_command import prepare
from normstack.launch.report_command import report
from normstack.launch.submit_command import slurm_job, slurm_node, submit
from normstack.launch.sweep_command import sweep, sweep_task
from normstack.launch.train_command import train, verify

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (prepare, plan, train, verify):
    app.command()(command)
app.add_typer(bench, name="bench")
app.command()(submit)
app.command()(sweep)
app.command()(report)
app.command("eval")(evaluate)
app.command()(generate)
app.command()(export)
app.command("import")(import_model)
app.command(hidden=True)(sweep_task)
app.command(hidden=True)(slurm_job)
app.command(hidden=True)(slurm_node)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"normstack {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Pretraining for very deep language models."""


def main() -> None:
    # Until a command has something to save, any request to stop is met at once.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="normstack")
    except (InputError, RunError) as error:
        placement = external_placement()
        if placement is None or placement.local_rank == 0:
            say_aside(f"error: {error}")
        sys.exit(ExitStatus.BAD_INPUT if isinstance(error, InputError) else ExitStatus.CRASHED)
    except SystemExit as ending:
        interrupted = ending.code == 128 + signal.SIGINT  # typer's status for KeyboardInterrupt
        sys.exit(ExitStatus.STOPPED if interrupted else ending.code)
