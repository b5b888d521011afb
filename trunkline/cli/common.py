"""Option declarations and error handling that the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from trunkline.cli.api_keys import select_client_key
from trunkline.cli.output import sanitize_text
from trunkline.config.engine_options import format_flag
from trunkline.errors import TrunklineError


def declare_option(name: str, help_text: str, *aliases: str, **kwargs: Any) -> Any:
    """Declare the flag for `name`, which can also be set through the variable `TRUNKLINE_<NAME>`."""
    return typer.Option(format_flag(name), *aliases, envvar=f"TRUNKLINE_{name.upper()}", help=help_text, **kwargs)


DEFAULT_URL = "http://127.0.0.1:8000"
UrlArgument = Annotated[str, typer.Argument(envvar="TRUNKLINE_URL", is_eager=True, help="The server's base URL.")]
ApiKeyOption = Annotated[
    str | None, declare_option("api_key", "The API key, if the server requires one.", callback=select_client_key)
]
JsonOption = Annotated[bool, declare_option("json", "Print JSON instead of a table.")]


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a `TrunklineError` without a traceback, and exit with status 1."""
    try:
        yield
    except TrunklineError as error:
        typer.echo(sanitize_text(f"Error: {error}"), err=True)
        raise typer.Exit(1) from None
