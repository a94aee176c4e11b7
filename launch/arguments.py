"""The arguments that several commands share, and the checks that every config passes first."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from normstack.configs.schema import Config

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset such as demo.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Settings that replace the config's, such as optim.lr=3e-4."
    ),
]


@contextmanager
def checked_config(source: str, overrides: list[str] | None) -> Iterator["Config"]:
    """The config, with its scheme and parallel settings checked. Errors inside name the line at fault."""
    from normstack.configs.layout import check_parallel
    from normstack.configs.loader import open_config
    from normstack.model.schemes import check_scheme

    with open_config(source, overrides or ()) as config:
        check_parallel(config)
        check_scheme(config.model, config.plugins)
        yield config
