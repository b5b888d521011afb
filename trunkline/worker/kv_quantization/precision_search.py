"""Searches for low-bit per-layer KV formats whose loss is within a budget."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

from tqdm import tqdm

from trunkline.kernels.kv_layout import UNQUANTIZED, LayerFormat

Formats = tuple[LayerFormat, ...]
LossFunction = Callable[[Formats], float]

# Quantizing keys causes about ten times the loss of quantizing values, so keys are promoted first.
_PROMOTION_ORDER = (
    ("key_bits", 4, 8),
    ("value_bits", 4, 8),
    ("key_bits", 8, UNQUANTIZED),
    ("value_bits", 8, UNQUANTIZED),
)


def _set_layer_bits(formats: Formats, layers: Iterable[int], field_name: str, bits: int) -> Formats:
    selected_layers = set(layers)
    return tuple(
        layer._replace(**{field_name: bits}) if index in selected_layers else layer
        for index, layer in enumerate(formats)
    )


def _promote_sensitive_layers(
    formats: Formats,
    field_name: str,
    bits: int,
    is_within_budget: Callable[[Formats], bool],
    estimate_loss: LossFunction,
) -> Formats:
    """Promote the most sensitive layers to `bits`. Promoting all layers must be within budget.

    A layer's sensitivity is the loss when it is the only layer that is not promoted.
    """
    layers = set(range(len(formats)))
    progress = tqdm(sorted(layers), desc="Ranking layers by sensitivity", unit="layer")
    sensitivity = {
        layer: estimate_loss(_set_layer_bits(formats, layers - {layer}, field_name, bits)) for layer in progress
    }
    ranked_layers = sorted(sensitivity, key=sensitivity.__getitem__, reverse=True)
    # The resulting count has been verified to be within budget, even if the loss is not monotonic.
    layer_count = bisect_left(
        range(len(layers)),
        True,
        lo=1,
        key=lambda n: is_within_budget(_set_layer_bits(formats, ranked_layers[:n], field_name, bits)),
    )
    return _set_layer_bits(formats, ranked_layers[:layer_count], field_name, bits)


def promote_precision(
    formats: Formats, is_within_budget: Callable[[Formats], bool], estimate_loss: LossFunction
) -> Formats:
    """Raise the bit widths of `formats` until they are within budget, or else return unquantized formats.

    `formats` must be the same in every layer and exceed the budget.
    """
    for field_name, low_bits, high_bits in _PROMOTION_ORDER:
        if getattr(formats[0], field_name) == low_bits:
            promoted = _set_layer_bits(formats, range(len(formats)), field_name, high_bits)
            if is_within_budget(promoted):
                return _promote_sensitive_layers(formats, field_name, high_bits, is_within_budget, estimate_loss)
            formats = promoted
    return formats
