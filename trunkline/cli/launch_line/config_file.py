"""Reads the YAML file that `--config` names. Errors never quote its contents, which may include API keys."""

import json
from pathlib import Path
from typing import NamedTuple

import yaml

from trunkline.errors import StartupError


class ConfigEntry(NamedTuple):
    name: str
    values: list[str]
    location: str


def _read_value(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    # A scalar keeps its text, because YAML would read a key such as 0123 or 1e10 as a number.
    return node.value if isinstance(node, yaml.ScalarNode) else json.dumps(loader.construct_document(node), default=str)


def _read_entries(path: Path, loader: yaml.SafeLoader) -> list[ConfigEntry]:
    root, entries = loader.get_single_node(), []
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"--config {path} must consist of one or more lines such as `max-model-len: 8192`.")
    for name_node, value_node in root.value:
        is_null = value_node.tag == "tag:yaml.org,2002:null"
        nodes = value_node.value if isinstance(value_node, yaml.SequenceNode) else [] if is_null else [value_node]
        values = [_read_value(loader, node) for node in nodes]
        location = f"{path}, line {name_node.start_mark.line + 1}"
        entries.append(ConfigEntry(_read_value(loader, name_node), values, location))
    return entries


def read_config_file(path: Path) -> list[ConfigEntry]:
    try:
        return _read_entries(path, yaml.SafeLoader(path.expanduser().read_bytes()))
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        position = f", line {mark.line + 1}, column {mark.column + 1}" if (mark := error.problem_mark) else ""
        raise StartupError(
            f"--config {path}{position}: invalid YAML. Check the quotes, and use only plain spaces, not tabs."
        ) from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        raise StartupError(f"--config {path} cannot be read as YAML in UTF-8.") from None
