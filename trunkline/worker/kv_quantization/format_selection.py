"""Calibrates and checks a quantized KV format on first use, and stores the report for later startups."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trunkline.config.engine_options import EngineOptions
from trunkline.kernels.kv_cache import KeyTransform
from trunkline.kernels.kv_layout import KVLayout
from trunkline.models.decoder import Decoder
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.worker.fingerprint import compute_hash, serialize_layout
from trunkline.worker.kv_quantization.calibration import build_key_transforms, calibrate_keys
from trunkline.worker.kv_quantization.report_file import get_report_path, load_report, save_report
from trunkline.worker.kv_quantization.sample_text import load_sample_tokens
from trunkline.worker.kv_quantization.self_check import KL_BUDGETS, QuantizationReport, run_self_check
from trunkline.worker.memory_plan import BatchLimits
from trunkline.worker.parallel.rank_group import RankGroup

logger = logging.getLogger(__name__)

CALIBRATION_TOKENS = 512
CHECK_TOKENS = 1536
# Increment this when the formats, the calibration or the self-check change, so that older reports are ignored.
_METHOD_VERSION = 2


@dataclass(frozen=True)
class KVFormat:
    """The KV format that the engine uses, which may have more bits than `requested`."""

    layout: KVLayout
    requested: KVLayout
    transforms: list[KeyTransform] | None = None
    statistics: Tensor | None = None
    report: QuantizationReport | None = None

    def format_summary(self) -> str:
        report = self.report
        assert report is not None
        rounding = f", plus {report.rounding_kl:.2g} for rounding" if report.rounding_kl else ""
        text = (
            f"{self.requested.name} gives KL {report.requested_kl:.2g} from the unquantized cache "
            f"(budget {report.budget:g}{rounding})."
        )
        if self.layout != self.requested:
            size_increase = self.layout.token_bytes / self.requested.token_bytes - 1
            text += f" Promoted to {self.layout.name}, with KL {report.kl:.2g}"
            text += f" and {size_increase:.0%} more bytes per token."
        return text


def select_kv_format(
    options: EngineOptions,
    checkpoint: Checkpoint,
    get_fingerprint: Callable[[], str],
    decoder: Decoder,
    requested: KVLayout,
    max_model_len: int,
    group: RankGroup | None = None,
) -> KVFormat:
    """Every rank of `group` calls this. They compute the same logits, so their self-checks make the same decisions."""
    if not requested.quantized_bits:
        return KVFormat(requested, requested)
    config, ops, group = decoder.config, decoder.ops, group or RankGroup()
    limits = BatchLimits.from_options(options, ops.device.type)
    budget = options.kv_cache_max_kl or KL_BUDGETS[requested.quantized_bits]
    # Accuracy is meaningless with random weights.
    runs_self_check = options.kv_self_check and options.load_format != "dummy"
    path = (
        get_report_path(compute_hash(_METHOD_VERSION, get_fingerprint(), serialize_layout(requested), budget))
        if runs_self_check
        else None
    )
    stored_report, may_overwrite = None, True
    try:
        stored_report = load_report(path) if path and not group.rank else None
    except OSError as error:
        logger.warning("The self-check runs again because its stored report cannot be read: %s", error)
        may_overwrite = False
    statistics, report = group.run_on_first_rank(lambda: stored_report) or (None, None)
    tokenizer = None if report else checkpoint.load_tokenizer()

    def load_tokens(name: str, count: int) -> list[int]:
        return load_sample_tokens(name, min(count, config.max_model_len), tokenizer, config.vocab_size)

    if statistics is None:
        statistics = calibrate_keys(decoder, requested, limits, load_tokens("calibration.txt", CALIBRATION_TOKENS))
        statistics = torch.cat(group.gather_objects(statistics))
    rank_statistics = statistics.chunk(group.size)[group.rank]
    transforms = build_key_transforms(rank_statistics, config, requested, max(max_model_len, CHECK_TOKENS), ops.device)
    if path is None:
        return KVFormat(requested, requested, transforms, statistics)
    origin = "cached" if report else "measured"
    if report is None:
        logger.info("Checking %s KV on this checkpoint. The report is stored for later startups.", requested.name)
        report = run_self_check(
            decoder, requested, limits, transforms, load_tokens("self_check.txt", CHECK_TOKENS), budget
        )
        # This fails if a rank has exited, in which case the report is invalid.
        group.wait_for_all_ranks()
        if may_overwrite and not group.rank:
            save_report(path, statistics, report)
    layout = replace(requested, formats=report.formats)
    kv_format = KVFormat(layout, requested, transforms if layout.quantized_bits else None, statistics, report)
    logger.log(
        logging.INFO if layout == requested else logging.WARNING,
        "Self-check (%s): %s",
        origin,
        kv_format.format_summary(),
    )
    return kv_format
