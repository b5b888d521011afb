"""The `trunkline` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from trunkline.cli.audit.command import audit_cache
from trunkline.cli.batch.command import run_batch_file
from trunkline.cli.bench.command import benchmark_server
from trunkline.cli.cost.command import estimate_cost
from trunkline.cli.key import generate_key
from trunkline.cli.launch_line.command import LaunchLineCommand
from trunkline.cli.plan.command import plan_capacity
from trunkline.cli.ps import show_status
from trunkline.cli.serve import serve_model
from trunkline.cli.tune import tune_model

# Tracebacks with local variables would print prompts and keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("serve", cls=LaunchLineCommand)(serve_model)
app.command("batch", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(run_batch_file)
app.command("plan")(plan_capacity)
app.command("tune")(tune_model)
app.command("ps")(show_status)
app.command("bench")(benchmark_server)
app.command("audit")(audit_cache)
app.command("cost")(estimate_cost)
app.command("key")(generate_key)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"trunkline {version('trunkline')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """An LLM server that computes, stores and reads a shared prefix once."""
