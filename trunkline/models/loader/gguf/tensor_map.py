"""Locates each tensor of a model in a GGUF file, and describes how to invert what llama.cpp's converter did to it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trunkline.errors import StartupError
from trunkline.kernels.quantization.weight_format import Q8_0, WeightFormat
from trunkline.models.config import AttentionSpec, DeltaNetSpec, ModelConfig
from trunkline.models.loader.gguf.config import ROPE_DIVISORS
from trunkline.models.loader.gguf.header import TensorInfo
from trunkline.models.weights import ModelSpec

Indices = NDArray[np.intp]

_MODEL_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{suffix}": f"post_ffw_norm{suffix}" for suffix in ("", "_1", "_2")},
    **{f"self_attn.{kind}_proj": f"attn_{kind}" for kind in "qkv"},
    **{f"self_attn.{kind}_norm": f"attn_{kind}_norm" for kind in "qk"},
    "self_attn.o_proj": "attn_output",
    **{
        f"{module}.{kind}_proj": f"ffn_{kind}{suffix}"
        for module, suffix in {
            "mlp": "",
            "mlp.shared_expert": "_shexp",
            "mlp.experts": "_exps",
            "experts": "_exps",
        }.items()
        for kind in ("gate", "up", "down")
    },
    **dict.fromkeys(("mlp.gate", "mlp.router", "router.proj"), "ffn_gate_inp"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_LAYER_PARAMETERS = {
    "self_attn.sinks": "attn_sinks.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
# The converter may concatenate the rows of these modules.
_FUSED_MODULES = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_ARCHITECTURES_WITH_FFN_NORM = ("llama", "smollm3", "mistral3", "qwen2", "qwen3", "qwen3moe")
_ARCHITECTURES_WITH_INTERLEAVED_ROPE = ("llama", "smollm3", "mistral3")
_LAYER_TENSOR = re.compile(r"model\.layers\.(\d+)\.(.+)")
_OTHER_MODALITY_PREFIXES = ("v.", "a.", "mm.")


@dataclass(frozen=True)
class TensorView:
    stored: TensorInfo
    shape: tuple[int, ...]
    row_axis: int
    """1 if the first axis is that of the experts, and otherwise 0."""
    first_row: int
    row_order: Indices | None = None
    """The stored row, counted from `first_row`, of each row. The rows of a vector are its elements."""
    column_heads: Indices | None = None
    """The stored index of each head, if the columns are heads in another order."""
    restore_values: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None

    def get_stored_rows(self, rows: slice) -> Indices:
        if self.row_order is None:
            return self.first_row + np.arange(*rows.indices(self.shape[self.row_axis]))
        return self.first_row + self.row_order[rows]

    @property
    def splits_blocks(self) -> bool:
        """Whether reordering the columns would separate values that are quantized together."""
        heads = self.column_heads
        return heads is not None and self.shape[-1] // len(heads) % self.stored.type.block_size > 0

    @property
    def is_converted(self) -> bool:
        """Whether the tensor is quantized again, to Q8_0, as it loads."""
        return not self.stored.type.is_float and (self.stored.type.format is None or self.splits_blocks)

    @property
    def format(self) -> WeightFormat | None:
        return Q8_0 if self.is_converted else self.stored.type.format


def _get_stored_name(name: str, architecture: str) -> str:
    match = _LAYER_TENSOR.fullmatch(name)
    module, _, kind = (match[2] if match else name).rpartition(".")
    if not match:
        return f"{_MODEL_MODULES[module]}.{kind}"
    if module == "post_attention_layernorm" and architecture in _ARCHITECTURES_WITH_FFN_NORM:
        module = "pre_feedforward_layernorm"
    return f"blk.{match[1]}." + (_LAYER_PARAMETERS.get(match[2]) or f"{_LAYER_MODULES[module]}.{kind}")


def _transpose_indices(*shape: int, axis: int = 0) -> Indices:
    return np.arange(np.prod(shape)).reshape(shape).swapaxes(axis, axis + 1).flatten()


def _restore_value_head_order(view: TensorView, name: str, spec: DeltaNetSpec) -> TensorView:
    """The file cycles through the key heads, but the kernels expect each key head's value heads to be adjacent."""
    if spec.num_value_heads == spec.num_key_heads or name.startswith("norm."):
        return view
    head_counts = spec.num_value_heads // spec.num_key_heads, spec.num_key_heads
    if name.startswith("out_proj."):
        return replace(view, column_heads=_transpose_indices(*head_counts))
    row_count = view.shape[0]
    order = _transpose_indices(*head_counts, 1 if row_count == spec.num_value_heads else spec.value_head_dim)
    query_and_key_rows = row_count - len(order)
    return replace(view, row_order=np.concatenate([np.arange(query_and_key_rows), query_and_key_rows + order]))


def _invert_conversion(view: TensorView, name: str, architecture: str, config: ModelConfig) -> TensorView:
    if name.endswith("A_log"):
        view = replace(view, restore_values=lambda decay: np.log(-decay))
    elif config.norm_offset and name.endswith("norm.weight") and "linear_attn" not in name:
        view = replace(view, restore_values=lambda weight: weight - np.float32(config.norm_offset))
    if not (match := _LAYER_TENSOR.fullmatch(name)):
        return view
    mixer, (sublayer, _, parameter) = config.layers[int(match[1])].mixer, match[2].partition(".")
    if isinstance(mixer, DeltaNetSpec) and sublayer == "linear_attn":
        return _restore_value_head_order(view, parameter, mixer)
    is_interleaved = architecture in _ARCHITECTURES_WITH_INTERLEAVED_ROPE and parameter.startswith(("q_proj", "k_proj"))
    if isinstance(mixer, AttentionSpec) and is_interleaved:
        head_count = view.shape[0] // mixer.head_dim
        return replace(view, row_order=_transpose_indices(head_count, mixer.head_dim // 2, 2, axis=1))
    return view


class _TensorLocator:
    def __init__(self, name: str, tensors: dict[str, TensorInfo], shapes: dict[str, tuple[int, ...]]) -> None:
        """`shapes` has the expected shape of each tensor, by the name that it has if it is not fused."""
        self._name, self._tensors, self._shapes = name, tensors, shapes

    def _find_parts(self, stored_name: str) -> tuple[str, list[str]]:
        """Return the name of the tensor that contains `stored_name`, and the names of all its parts."""
        if stored_name in self._tensors:
            return stored_name, [stored_name]
        for fused, modules in _FUSED_MODULES.items():
            for module in modules:
                prefix, found, kind = stored_name.partition(f".{module}.")
                if found and (fused_name := f"{prefix}.{fused}.{kind}") in self._tensors:
                    parts = (f"{prefix}.{part}.{kind}" for part in modules)
                    return fused_name, [part for part in parts if part in self._shapes]
        raise StartupError(f"{self._name} is missing the tensor {stored_name}.")

    def locate_tensor(self, stored_name: str) -> TensorView:
        container, parts = self._find_parts(stored_name)
        stored, shape = self._tensors[container], self._shapes[stored_name]
        axis = int("_exps." in stored_name and len(shape) > 1)
        row_counts = [self._shapes[part][axis] for part in parts]
        expected_shape = [*shape[:axis], sum(row_counts), *shape[axis + 1 :]]
        # The converter drops dimensions of size 1.
        if [size for size in stored.shape if size != 1] != [size for size in expected_shape if size != 1]:
            raise StartupError(
                f"{container} has shape {list(stored.shape)}, but {self._name} implies {expected_shape}."
            )
        return TensorView(stored, shape, axis, sum(row_counts[: parts.index(stored_name)]))


def map_tensors(
    name: str, architecture: str, tensors: dict[str, TensorInfo], config: ModelConfig
) -> dict[str, TensorView]:
    """Return a view for each tensor that `config` needs, by its name in transformers.

    An unused tensor indicates a feature that the decoder would silently skip, so it is an error.
    """
    spec = ModelSpec(config)
    stored_names = {tensor_name: _get_stored_name(tensor_name, architecture) for tensor_name in spec.shapes}
    locator = _TensorLocator(name, tensors, {stored_names[key]: shape for key, shape in spec.shapes.items()})
    views = {
        tensor_name: _invert_conversion(locator.locate_tensor(stored_name), tensor_name, architecture, config)
        for tensor_name, stored_name in stored_names.items()
    }
    accepted = {view.stored.name for view in views.values()}
    accepted |= {_get_stored_name(f"{module}.weight", architecture) for module in spec.optional_modules}
    accepted |= {ROPE_DIVISORS} if architecture in (*_ARCHITECTURES_WITH_INTERLEAVED_ROPE, "gemma4") else set()
    prediction_blocks = {key.partition("nextn.")[0] for key in tensors if ".nextn." in key}
    for stored_name in tensors:
        if stored_name not in accepted and not stored_name.startswith((*_OTHER_MODALITY_PREFIXES, *prediction_blocks)):
            raise StartupError(f"{name} contains {stored_name}, which the architecture {architecture} does not use.")
    return views
