"""The format of each of a model's matrices, known before any weight is downloaded and without PyTorch."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from trunkline.kernels.quantization.weight_format import MXFP4, NVFP4, WeightFormat

Rule = tuple[re.Pattern[str], WeightFormat | None]
"""The format of the modules whose whole name matches a pattern."""


def format_scheme_name(formats: Iterable[WeightFormat | None]) -> str:
    names = {{NVFP4: "NVFP4", MXFP4: "MXFP4"}.get(item, item.code_type.name) for item in formats if item}
    return "+".join(sorted(names))


def _list_module_aliases(module: str) -> list[str]:
    """Return the names that a quantization config may use for the canonical `module`."""
    names = [module]
    if ".experts." in module:
        names += [module.replace(".experts.", ".experts.0."), re.sub(r"(gate|up)_proj$", "gate_up_proj", module)]
    return [
        alias
        for name in names
        for alias in (name, name.replace("model.", "model.language_model.", 1), f"language_model.{name}")
    ]


@dataclass(frozen=True)
class QuantizationScheme:
    name: str = ""
    """The name in logs and in `trunkline plan`, such as `FP8`. It is empty if the model is not quantized."""
    method: str = ""
    """The checkpoint's `quant_method`. It is empty if the checkpoint is not quantized."""
    quantizes_on_load: bool = False
    rules: tuple[Rule, ...] = ()
    """The first rule that matches a module applies. A module without one is not quantized."""
    formats: Mapping[str, WeightFormat | None] = field(default_factory=dict)
    """The formats that are known by tensor name, which take precedence over `rules`."""
    block_size: tuple[int, ...] = ()
    """The rows and columns that share one FP8 scale, if config.json specifies them."""
    is_gptq_v1: bool = False
    has_scattered_groups: bool = False
    """If true, activation ordering scatters each group over the columns, so grouped matrices are dequantized."""
    _matched_formats: dict[str, WeightFormat | None] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def summary(self) -> str:
        return f"dequantized from {self.name}" if self.has_scattered_groups else self.name

    def get_format(self, name: str) -> WeightFormat | None:
        """Return the format in which the matrix with the canonical tensor `name` is read."""
        if name in self.formats:
            return self.formats[name]
        stored_format = self.get_configured_format(name)
        return None if self.has_scattered_groups and stored_format and stored_format.group_size else stored_format

    def get_configured_format(self, name: str) -> WeightFormat | None:
        """Return the format that `rules` give for the tensor `name`."""
        if name not in self._matched_formats:
            aliases = _list_module_aliases(name.removesuffix(".weight"))
            matches = (weight_format for pattern, weight_format in self.rules if any(map(pattern.fullmatch, aliases)))
            self._matched_formats[name] = next(matches, None)
        return self._matched_formats[name]
