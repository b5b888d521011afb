"""Applies `--hf-overrides` to a checkpoint's config."""

from collections.abc import Mapping
from typing import Any

from trunkline.errors import StartupError

_ROPE_KEYS = ("rope_scaling", "rope_parameters")


def _merge_recursively(base: Any, override: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(override, Mapping)):
        return override
    return {**base, **{key: _merge_recursively(base.get(key), value) for key, value in override.items()}}


def _override_rope(current: Mapping[str, Any], override: Any) -> dict[str, Any]:
    if not isinstance(override, Mapping):
        raise StartupError("--hf-overrides: rope_scaling and rope_parameters must be JSON objects.")
    layer_types = [key for key, value in current.items() if isinstance(value, Mapping)]
    if layer_types and not override.keys() <= set(layer_types):
        raise StartupError(f"--hf-overrides: this model has RoPE parameters for each of {', '.join(layer_types)}.")
    # transformers reads the older key `type` only if `rope_type` is absent.
    return _merge_recursively(
        current, {"rope_type" if key == "type" else key: value for key, value in override.items()}
    )


def apply_config_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with `overrides` merged in. In a multimodal config, they apply to the text model."""
    result = dict(config)
    # The two keys are the older and the newer name of one object. Replacing it could drop the model's rope_theta.
    rope_key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    for key, value in overrides.items():
        if isinstance(text_config := result.get("text_config"), Mapping) and key != "quantization_config":
            is_nested = key == "text_config" and isinstance(value, Mapping)
            result["text_config"] = apply_config_overrides(text_config, value if is_nested else {key: value})
        elif key == "text_config" and isinstance(value, Mapping):
            result = apply_config_overrides(result, value)
        elif key in _ROPE_KEYS:
            result[rope_key] = _override_rope(result.get(rope_key) or {}, value)
        elif key == "rope_theta" and rope_key == "rope_parameters":
            result[rope_key] = _override_rope(result[rope_key], {key: value})
        else:
            result[key] = _merge_recursively(result.get(key), value)
    return result
