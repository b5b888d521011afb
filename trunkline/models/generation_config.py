"""Reads a checkpoint's default sampling parameters and EOS token IDs."""

from dataclasses import dataclass
from typing import Any

from trunkline.errors import InvalidRequestError, StartupError
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.protocol.request import NEUTRAL_SAMPLING, SamplingParams


@dataclass(frozen=True)
class GenerationConfig:
    sampling_defaults: dict[str, Any]
    eos_token_ids: frozenset[int]


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    generation = checkpoint.generation_config
    sampling = {name: generation[name] for name in NEUTRAL_SAMPLING if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)
    except InvalidRequestError as error:
        raise StartupError(f"The generation_config.json of {checkpoint.name} is not valid. {error}") from error
    config, eos_token_ids = checkpoint.read_json("config.json"), []
    for settings in (generation, config, config.get("text_config") or {}):
        if (value := settings.get("eos_token_id")) is not None:
            eos_token_ids += value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in eos_token_ids):
        raise StartupError(
            f"The eos_token_id of {checkpoint.name} must be an integer or a list of integers, not {eos_token_ids}."
        )
    return GenerationConfig(sampling, frozenset(eos_token_ids))
