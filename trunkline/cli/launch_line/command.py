"""The command class of `trunkline serve`, which passes Typer only the flags that it declares."""

import logging
import os
from typing import Any

from typer.core import TyperCommand, TyperOption

from trunkline.cli.common import exit_on_error
from trunkline.cli.launch_line.foreign_flags import Arity
from trunkline.cli.launch_line.ollama_variables import read_ollama_kv_cache_type
from trunkline.cli.launch_line.parser import MODEL_FLAG, LaunchLineParser
from trunkline.system.logging_config import configure_logging

logger = logging.getLogger(__name__)


def _is_set_by_variable(flag: str) -> bool:
    return bool(os.environ.get("TRUNKLINE" + flag[1:].upper().replace("-", "_")))


class LaunchLineCommand(TyperCommand):
    """The order of precedence is the command line, `TRUNKLINE_` variables, the `--config` file, and the defaults."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args:
            return super().parse_args(ctx, ["--help"])
        options = {option.opts[0]: option for option in self.params if isinstance(option, TyperOption)}
        arities: dict[str, Arity] = {
            flag: "none" if option.is_flag else "many" if option.multiple else "one" for flag, option in options.items()
        }
        parser = LaunchLineParser(arities, {alias: flag for flag, option in options.items() for alias in option.opts})
        configure_logging()
        with exit_on_error():
            line, config = parser.parse_command_line(args, os.environ.get("TRUNKLINE_CONFIG", ""))
            settings = {flag: values for flag, values in config.options.items() if not _is_set_by_variable(flag)}
            settings |= line.options
            if "--kv-cache-type" not in settings and not _is_set_by_variable("--kv-cache-type"):
                settings["--kv-cache-type"] = [*filter(None, [read_ollama_kv_cache_type()])]
        for note in dict.fromkeys(config.notes + line.notes):
            logger.info("%s", note)
        os.environ.update(config.environment | line.environment)
        model, own_arguments = settings.pop(MODEL_FLAG, []), []
        for flag, values in settings.items():
            if arities[flag] == "none":
                own_arguments += [flag] * (values == ["true"])
            else:
                own_arguments += [f"{flag}={value}" for value in values]
        return super().parse_args(ctx, [*own_arguments, "--", *model])
