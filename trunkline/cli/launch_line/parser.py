"""Parses a launch line and its `--config` file into Trunkline's own flags. No error quotes an API key."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from trunkline.cli.launch_line.foreign_flags import CONFIG_FIELD_FLAGS, FOREIGN_FLAGS, Arity
from trunkline.errors import StartupError

MODEL_FLAG, CONFIG_FLAG = "--model", "--config"
_SECRET_FLAGS = ("--api-key", "--admin-key", "--hf-token", "--ssl-keyfile-password")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), "true") | dict.fromkeys(("false", "no", "off", "0"), "false")
# Shorter abbreviations would often match a flag that the user did not mean.
_MIN_ABBREVIATION_LENGTH = 10
# A generated key matches neither form: base64 has either "/" or the characters "-._", and it is not two words.
_MODEL_ID_PATTERN = re.compile(r"(?!sk-)(?=.*[-._])\w[\w.-]*/[\w.:-]+|[A-Z]?[a-z]+/[A-Z]?[a-z]+\d*")


@dataclass
class LaunchLine:
    options: dict[str, list[str]] = field(default_factory=dict)
    """The values of each of Trunkline's flags. An empty list selects the default."""
    notes: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class _Argument:
    flag: str
    values: list[str]
    subkey: str = ""
    """The field of a JSON value, as in `--speculative-config.method mtp`."""
    location: str = ""


def _parse_json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return {"True": True, "False": False}.get(text, text)


def _merge_subkeys(arguments: list[_Argument]) -> list[_Argument]:
    """Replace the arguments that set fields of one flag's JSON value with a single argument."""
    objects: dict[str, dict[str, Any]] = {argument.flag: {} for argument in arguments if argument.subkey}
    for argument in (argument for argument in arguments if argument.flag in objects):
        value, target = _parse_json_or_text(argument.values[-1]), objects[argument.flag]
        for key in reversed(argument.subkey.split(".") if argument.subkey else []):
            value = {key: value}
        if not isinstance(value, dict):
            raise StartupError(f"{argument.flag} must be a JSON object.")
        while len(value) == 1 and all(isinstance(side.get(key := next(iter(value))), dict) for side in (value, target)):
            target, value = target[key], value[key]
        target.update(value)
    merged = [_Argument(flag, [json.dumps(value)]) for flag, value in objects.items()]
    return [argument for argument in arguments if argument.flag not in objects] + merged


def _take_trailing_model(arguments: list[_Argument]) -> list[str]:
    """Remove and return the model in `--api-key KEY MODEL`, where it follows the values of a repeatable flag."""
    for argument in (argument for argument in arguments if len(argument.values) > 1):
        value = argument.values[-1]
        if _MODEL_ID_PATTERN.fullmatch(value) or Path(value).exists():
            return [argument.values.pop()]
        if "/" in value and "://" not in value:
            raise StartupError(
                f"The last value after {argument.flag} may be the model, but no such path exists. "
                "Put the model first, or pass it as --model."
            )
    return []


class LaunchLineParser:
    def __init__(self, arities: Mapping[str, Arity], aliases: Mapping[str, str]) -> None:
        """`arities` describes Trunkline's own flags, and `aliases` maps their short forms to them."""
        foreign_arities = {flag: rule.arity for flag, rule in FOREIGN_FLAGS.items()}
        self._arities: dict[str, Arity] = {
            **dict.fromkeys((MODEL_FLAG, *CONFIG_FIELD_FLAGS), "one"),
            **foreign_arities,
            **arities,
        }
        self._aliases = aliases

    def parse_command_line(self, tokens: Sequence[str], default_config: str = "") -> tuple[LaunchLine, LaunchLine]:
        """Return the settings of the command line, and those of its `--config` file."""
        arguments, models = self._split_tokens(deque(tokens))
        config_paths = [argument.values[0] for argument in arguments if argument.flag == CONFIG_FLAG]
        config_arguments = [
            argument
            for path in config_paths or filter(None, [default_config])
            for argument in self._read_config_arguments(Path(path))
        ]
        config = self._translate_arguments(config_arguments)
        has_model = models or MODEL_FLAG in (self._translate_arguments(arguments).options | config.options)
        models += [] if has_model else _take_trailing_model(arguments)
        line = self._translate_arguments(arguments)
        if len(models := [*dict.fromkeys(models + line.options.get(MODEL_FLAG, []))]) > 1:
            raise StartupError(
                f"The command has {len(models)} arguments that belong to no flag or to --model, but only the model "
                "may. Quote any value that contains spaces."
            )
        line.options |= {MODEL_FLAG: models} if models else {}
        return line, config

    def _resolve_flag(self, name: str) -> tuple[str, bool] | None:
        """Return the flag that `name` stands for, and whether `name` negates it."""
        name = name.replace("_", "-")
        if (name := self._aliases.get(name, name)) in self._arities:
            return name, False
        if name.startswith("--no-") and self._arities.get(positive := "--" + name.removeprefix("--no-")) == "none":
            return positive, True
        matches = [flag for flag in self._arities if flag.startswith(name) and len(name) >= _MIN_ABBREVIATION_LENGTH]
        return (matches[0], False) if len(matches) == 1 else None

    def _describe_unknown_flag(self, name: str) -> str:
        suggestions = get_close_matches(name.replace("_", "-"), self._arities, 1, 0.8)
        advice = f"Did you mean {suggestions[0]}?" if suggestions else "Remove it, or see `trunkline serve --help`."
        return f"No such option: {name}. {advice}"

    def _split_tokens(self, tokens: deque[str]) -> tuple[list[_Argument], list[str]]:
        arguments: list[_Argument] = []
        positionals: list[str] = []
        while tokens:
            if (token := tokens.popleft()) == "--":
                return arguments, [*positionals, *tokens]
            if not token.startswith("-"):
                positionals.append(token)
                continue
            name, has_value, inline_value = re.sub(r"^-O(?=\d)", "-O=", token).partition("=")
            name, _, subkey = name.partition(".")
            if not (resolved := self._resolve_flag(name)):
                if arguments and arguments[-1].flag in _SECRET_FLAGS:
                    raise StartupError(
                        f"No such option: the argument that follows {arguments[-1].flag} and its values. "
                        f"Pass a key that starts with a hyphen as {arguments[-1].flag}=KEY."
                    )
                raise StartupError(self._describe_unknown_flag(name))
            flag, is_negated = resolved
            values = [inline_value] if has_value else self._take_values(flag, tokens)
            arguments.append(self._build_argument(flag, is_negated, values, subkey))
        return arguments, positionals

    def _take_values(self, flag: str, tokens: deque[str]) -> list[str]:
        arity, values = self._arities[flag], []
        if arity in ("one", "many"):
            if not tokens or (tokens[0].startswith("--") and self._resolve_flag(tokens[0].partition("=")[0])):
                raise StartupError(f"{flag} requires a value.")
            values.append(tokens.popleft())
        while tokens and not tokens[0].startswith("-") and (arity == "many" or (arity == "optional" and not values)):
            values.append(tokens.popleft())
        return values or ["true"]

    def _build_argument(
        self, flag: str, is_negated: bool, values: list[str], subkey: str = "", location: str = ""
    ) -> _Argument:
        if self._arities[flag] != "many" and len(values) > 1:
            raise StartupError(f"{location}{flag} takes one value, but has {len(values)}.")
        if self._arities[flag] == "none":
            if values[0].lower() not in _BOOLEANS:
                raise StartupError(f"{location}{flag} must be true or false.")
            values = [json.dumps((_BOOLEANS[values[0].lower()] == "true") != is_negated)]
        if flag in CONFIG_FIELD_FLAGS:
            flag, subkey = "--hf-overrides", f"{CONFIG_FIELD_FLAGS[flag]}.{subkey}".removesuffix(".")
        return _Argument(flag, values, subkey, location)

    def _read_config_arguments(self, path: Path) -> list[_Argument]:
        from trunkline.cli.launch_line.config_file import read_config_file  # Only --config needs the YAML library.

        arguments: dict[tuple[str, str], _Argument] = {}
        for entry in read_config_file(path):
            name, _, subkey = f"--{entry.name.lstrip('-')}".partition(".")
            location = f"{entry.location}: "
            if not (resolved := self._resolve_flag(name) or self._resolve_flag(name[1:])):
                raise StartupError(location + self._describe_unknown_flag(re.split(r"[\s=:]", name)[0]))
            flag, is_negated = resolved
            if flag == CONFIG_FLAG:
                raise StartupError(f"{location}a configuration file cannot include another.")
            if (flag, subkey) in arguments:
                raise StartupError(f"{location}{flag} is set twice.")
            if not entry.values and flag in _SECRET_FLAGS:
                # Otherwise a template with an unset variable would start a server without authentication.
                raise StartupError(f"{location}{flag} has no value.")
            if entry.values:
                arguments[flag, subkey] = self._build_argument(flag, is_negated, entry.values, subkey, location)
        return list(arguments.values())

    def _translate_arguments(self, arguments: list[_Argument]) -> LaunchLine:
        line = LaunchLine()
        for argument in _merge_subkeys(arguments):
            options = {argument.flag: argument.values}
            if rule := FOREIGN_FLAGS.get(argument.flag):
                try:
                    translation = rule.translate(argument.values[-1])
                except StartupError as error:
                    raise StartupError(f"{argument.location}{argument.flag} is not supported here. {error}") from None
                options = {flag: [] if value is None else [value] for flag, value in translation.options.items()}
                line.notes += [f"{argument.flag} {translation.note}"] if translation.note else []
                line.environment |= translation.environment
            for flag, values in options.items():
                line.options[flag] = line.options.get(flag, []) + values if self._arities[flag] == "many" else values
        return line
