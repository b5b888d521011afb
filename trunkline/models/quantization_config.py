"""Parses a checkpoint's quantization settings and `--quantization`, and rejects by name what is not implemented."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from trunkline.errors import StartupError
from trunkline.kernels.quantization.weight_format import (
    MXFP4,
    NVFP4,
    Q8_0,
    CodeType,
    OffsetType,
    ScaleType,
    WeightFormat,
)
from trunkline.models.quantization_scheme import QuantizationScheme, Rule, format_scheme_name

Settings = dict[str, Any]

MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"
SIDE_FILES = (MODELOPT_FILE, GPTQ_FILE)
_FP8_PER_ROW = WeightFormat(CodeType.FP8, 0, ScaleType.FP32)
_FP8_PER_BLOCK = _FP8_PER_ROW._replace(group_size=128)
_MXFP8 = WeightFormat(CodeType.FP8, 32, ScaleType.E8M0)
_ON_LOAD_FORMATS = {
    "fp8": _FP8_PER_ROW,
    "int8": Q8_0,
    "int4": WeightFormat(CodeType.INT4, 32, ScaleType.FP16, OffsetType.ZERO_POINT),
}
_MODELOPT_FORMATS = {
    "FP8": _FP8_PER_ROW,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_PER_ROW,
    "FP8_PB_WO": _FP8_PER_BLOCK,
    "MXFP8": _MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_COMPRESSED_TENSORS_FORMATS = (
    "dense",
    "mixed-precision",
    *(f"{name}-quantized" for name in ("naive", "float", "int", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
)
_EMBEDDINGS, _LM_HEAD = r"model\.embed_tokens(?:_per_layer)?", "lm_head"
_ROUTERS = r".*\.(?:mlp\.gate|router|router\.proj|shared_expert_gate)"
# The recurrent layers' beta and decay projections have one row for each head.
_RECURRENT_GATES = r".*\.in_proj_[ab]"
_LAYER_PROJECTIONS = rf"(?!{_ROUTERS}$)model\.layers\..*"


def _make_unsupported_error(feature: str) -> StartupError:
    return StartupError(f"This checkpoint's weights are quantized with {feature}, which Trunkline does not implement.")


def _check_setting(settings: Settings, name: str, supported: Iterable[Any], default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if value not in supported:
        raise _make_unsupported_error(f"{name}={value!r}")
    return value


def _get_group_size(settings: Settings, default: int = -1) -> int:
    """Return `group_size` as `WeightFormat` defines it."""
    group_size = settings.get("group_size") or default
    if not isinstance(group_size, int) or group_size < -1:
        raise _make_unsupported_error(f"group_size={group_size!r}")
    return max(0, group_size)


def _translate_pattern(pattern: str) -> str:
    """Convert a module's name, a glob, a class name or `re:EXPRESSION` to a regular expression."""
    if pattern.startswith("re:"):
        return f"(?:{pattern.removeprefix('re:')}).*"
    if pattern == "Linear":
        return rf"{_LAYER_PROJECTIONS}|{_LM_HEAD}|model\.per_layer_model_projection"
    if pattern == "Embedding":
        return _EMBEDDINGS
    # A name may omit its prefix, and includes its submodules.
    return rf"(?:.*\.)?(?:{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')})"


def _make_rule(patterns: Iterable[str] | None, weight_format: WeightFormat | None) -> Rule:
    return re.compile("|".join(map(_translate_pattern, patterns or ())) or "(?!)"), weight_format


def _make_scheme(rules: Iterable[Rule], **fields: Any) -> QuantizationScheme:
    rules = tuple(rules)
    return QuantizationScheme(format_scheme_name(weight_format for _, weight_format in rules), rules=rules, **fields)


def _make_layer_rules(settings: Settings, weight_format: WeightFormat | None) -> list[Rule]:
    """Return the rules of a method that quantizes the layers' projections, except for those that it lists."""
    skipped = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ())]
    return [_make_rule(skipped, None), (re.compile(_LAYER_PROJECTIONS), weight_format)]


def _parse_fp8(settings: Settings) -> QuantizationScheme:
    _check_setting(settings, "fmt", ["e4m3"], "e4m3")
    rows, columns = settings.get("weight_block_size") or (0, 0)
    weight_format = _FP8_PER_ROW._replace(group_size=_get_group_size({"group_size": columns}))
    return _make_scheme(_make_layer_rules(settings, weight_format), block_size=(int(rows), columns))


def _parse_mxfp4(settings: Settings) -> QuantizationScheme:
    return _make_scheme([_make_rule(settings.get("modules_to_not_convert"), None), _make_rule(["experts"], MXFP4)])


def _parse_awq(settings: Settings) -> QuantizationScheme:
    _check_setting(settings, "bits", [4], 4)
    _check_setting({"version": str(settings.get("version") or "gemm").lower()}, "version", ["gemm"])
    weight_format = WeightFormat(CodeType.INT4, _get_group_size(settings, 128), ScaleType.FP16, OffsetType.ZERO_POINT)
    return _make_scheme(_make_layer_rules(settings, weight_format))


def _parse_gptq_format(settings: Settings) -> WeightFormat:
    code_type = CodeType(f"int{_check_setting(settings, 'bits', [4, 8])}")
    offset_type = OffsetType.NONE if settings.get("sym", True) else OffsetType.ZERO_POINT
    return WeightFormat(code_type, _get_group_size(settings, 128), ScaleType.FP16, offset_type)


def _parse_gptq(settings: Settings) -> QuantizationScheme:
    version = _check_setting(settings, "checkpoint_format", ["gptq", "gptq_v2"], settings.get("format") or "gptq")
    _check_setting(settings, "pack_dtype", ["int32"], "int32")
    _check_setting(settings, "is_marlin_format", [False], False)
    weight_format = _parse_gptq_format(settings)
    # `dynamic` maps "-:EXPRESSION" to skipped modules, and "+:EXPRESSION" to other settings.
    rules = [
        _make_rule(
            [f"re:{pattern.removeprefix('+:').removeprefix('-:')}"],
            None if pattern.startswith("-:") else _parse_gptq_format(settings | overrides),
        )
        for pattern, overrides in (settings.get("dynamic") or {}).items()
    ]
    if groups := settings.get("modules_in_block_to_quantize"):
        rules.append(_make_rule((module for group in groups for module in group), weight_format))
    else:
        rules += [(re.compile(_RECURRENT_GATES), None), *_make_layer_rules(settings, weight_format)]
    if settings.get("lm_head"):
        rules.append(_make_rule([_LM_HEAD], weight_format))
    is_reordered = bool(settings.get("desc_act") and weight_format.group_size and not settings.get("static_groups"))
    return _make_scheme(rules, is_gptq_v1=version == "gptq", has_scattered_groups=is_reordered)


def _parse_compressed_weights(weights: Settings, scale_type: ScaleType) -> WeightFormat:
    number_type = _check_setting(weights, "type", ["int", "float"], "int")
    bits = _check_setting(weights, "num_bits", [4, 8], 8)
    strategy = _check_setting(weights, "strategy", [None, "tensor", "channel", "group", "tensor_group", "block"])
    group_size = _get_group_size({"group_size": weights["block_structure"][1]} if strategy == "block" else weights)
    if number_type == "int":
        offset_type = OffsetType.NONE if weights.get("symmetric", True) else OffsetType.ZERO_POINT
        return WeightFormat(CodeType(f"int{bits}"), group_size, scale_type, offset_type)
    _check_setting(weights, "symmetric", [True], True)
    if bits == 4:
        return NVFP4 if _check_setting(weights, "group_size", [16, 32]) == 16 else MXFP4
    is_mxfp8 = group_size == _MXFP8.group_size and "uint8" in str(weights.get("scale_dtype"))
    return _MXFP8 if is_mxfp8 else _FP8_PER_ROW._replace(group_size=group_size)


def _parse_compressed_tensors(settings: Settings) -> QuantizationScheme:
    # A transform of the weights is part of their stored values, but one of the activations would have to run.
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(not target["location"].startswith("weight") for target in transform["apply"]):
            raise _make_unsupported_error("a transform_config that applies to activations")
    _check_setting(settings.get("sparsity_config") or {}, "format", ["dense"], "dense")
    scale_type = {"float32": ScaleType.FP32, "float16": ScaleType.FP16}.get(settings["dtype"], ScaleType.BF16)
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    for group in (settings, *groups):
        _check_setting(group, "format", _COMPRESSED_TENSORS_FORMATS, "dense")
    # A module's name takes precedence over a regular expression, and that over a class name.
    targets = sorted(
        (
            (target, _parse_compressed_weights(group["weights"], scale_type))
            for group in groups
            for target in group["targets"]
        ),
        key=lambda pair: (pair[0] in ("Linear", "Embedding"), pair[0].startswith("re:")),
    )
    rules = [_make_rule((target for target, _ in run), key) for key, run in groupby(targets, lambda pair: pair[1])]
    block_sizes = [group["weights"]["block_structure"] for group in groups if group["weights"].get("block_structure")]
    return _make_scheme(
        [_make_rule(settings.get("ignore"), None), *rules],
        block_size=tuple(map(int, block_sizes[0])) if block_sizes else (),
        has_scattered_groups=any(group["weights"].get("actorder") in (True, "group", "dynamic") for group in groups),
    )


def _parse_modelopt_format(settings: Settings) -> WeightFormat:
    algorithm = _check_setting({"quant_algo": str(settings.get("quant_algo")).upper()}, "quant_algo", _MODELOPT_FORMATS)
    if _MODELOPT_FORMATS[algorithm] == NVFP4:
        _check_setting(settings, "group_size", [NVFP4.group_size], NVFP4.group_size)
    return _MODELOPT_FORMATS[algorithm]


def _parse_modelopt(settings: Settings) -> QuantizationScheme:
    settings = settings | (settings.get("quantization") or {})
    if settings.get("quant_algo") is None:
        # Only the KV cache is quantized.
        return QuantizationScheme()
    skipped = _make_rule([*(settings.get("exclude_modules") or ()), *(settings.get("ignore") or ())], None)
    if settings["quant_algo"] != "MIXED_PRECISION":
        return _make_scheme([skipped, _make_rule(["Linear"], _parse_modelopt_format(settings))])
    formats = {module: _parse_modelopt_format(layer) for module, layer in settings["quantized_layers"].items()}
    rules = (_make_rule((name for name in formats if formats[name] == key), key) for key in set(formats.values()))
    return _make_scheme([skipped, *rules])


_PARSERS: dict[str, Callable[[Settings], QuantizationScheme]] = {
    "fp8": _parse_fp8,
    "fbgemm_fp8": _parse_fp8,
    "mxfp4": _parse_mxfp4,
    "awq": _parse_awq,
    "gptq": _parse_gptq,
    "compressed-tensors": _parse_compressed_tensors,
    "modelopt": _parse_modelopt,
    "gguf": lambda settings: QuantizationScheme(settings["name"], formats=settings["formats"]),
}


def merge_side_files(raw_config: Settings, read_json: Callable[[str], Settings]) -> Settings:
    """Return `raw_config` with the settings of `SIDE_FILES`, if it has no quantization settings of its own."""
    if raw_config.get("quantization_config"):
        return raw_config
    for file_name, method in ((MODELOPT_FILE, "modelopt"), (GPTQ_FILE, "gptq")):
        if settings := read_json(file_name):
            return raw_config | {"quantization_config": {"quant_method": method} | settings}
    return raw_config


def _parse_checkpoint_scheme(raw_config: Settings, checkpoint_dtype: str | None) -> QuantizationScheme:
    settings = (
        raw_config.get("quantization_config")
        or (raw_config.get("text_config") or {}).get("quantization_config")
        or raw_config.get("compression_config")
        or raw_config.get("quantization")
    )
    if not settings:
        return QuantizationScheme()
    try:
        method = _check_setting(settings, "quant_method", _PARSERS, "modelopt" if "quant_algo" in settings else None)
        return replace(_PARSERS[method](settings | {"dtype": checkpoint_dtype}), method=method)
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"The checkpoint's quantization_config is not valid: {error!r}") from error


def parse_quantization(raw_config: Settings, checkpoint_dtype: str | None, requested: str | None) -> QuantizationScheme:
    """Return the checkpoint's scheme, or the one that `requested`, the value of `--quantization`, applies to it."""
    scheme = _parse_checkpoint_scheme(raw_config, checkpoint_dtype)
    if requested is None or requested == scheme.method or requested.upper() in scheme.name.split("+"):
        return scheme
    is_quantized = any(weight_format for _, weight_format in scheme.rules) or any(scheme.formats.values())
    if is_quantized:
        raise StartupError(
            f"--quantization {requested} does not match this checkpoint, which is {scheme.name} ({scheme.method}). "
            "Omit the option: a quantized checkpoint runs in its own format."
        )
    if requested not in _ON_LOAD_FORMATS:
        raise StartupError(
            f"--quantization {requested} requires a checkpoint in that format, but this one is not quantized. "
            f"To quantize it while loading, choose from {', '.join(_ON_LOAD_FORMATS)}."
        )
    rules = (
        (re.compile(f"{_EMBEDDINGS}|{_LM_HEAD}"), Q8_0),
        (re.compile(_RECURRENT_GATES), None),
        (re.compile(_LAYER_PROJECTIONS), _ON_LOAD_FORMATS[requested]),
    )
    return QuantizationScheme(requested.upper(), quantizes_on_load=True, rules=rules)
