"""Selects the device and the kernel backend from the engine options."""

import sys
from typing import TYPE_CHECKING

import torch

from trunkline.config.engine_options import EngineOptions
from trunkline.errors import StartupError
from trunkline.kernels.kv_layout import KVLayout
from trunkline.kernels.ops import Ops
from trunkline.kernels.reference.ops import ReferenceOps
from trunkline.models.config import ModelConfig
from trunkline.system.resource_limits import count_usable_cores
from trunkline.worker.layout_selection import select_weight_dtype

if TYPE_CHECKING:
    from trunkline.kernels.triton.ops import TritonOps

_DEFAULT_TUNING_SECONDS = 60


def select_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    device_type, _, index = name.partition(":")
    if device_type != "cuda" or not (index or "0").isdecimal():
        raise StartupError(f"--device {name} is not supported. Choose from auto, cpu, cuda, cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise StartupError(f"--device {name} is not available: PyTorch sees {torch.cuda.device_count()} GPUs.")
    device = torch.device(device_type, int(index or 0))
    # Triton launches on the current device.
    torch.cuda.set_device(device)
    return device


def select_ops(options: EngineOptions, stored_dtype: str | None) -> Ops:
    """Create the backend. It is imported lazily, so a GPU host needs no Numba and a CPU host needs no Triton."""
    device = select_device("cpu" if (options.device, options.kernels) == ("auto", "cpu") else options.device)
    dtype = getattr(torch, select_weight_dtype(options, stored_dtype, device.type))
    if options.kernels == "reference":
        return ReferenceOps(device, dtype)
    if options.kernels == "triton" or (options.kernels == "auto" and device.type == "cuda"):
        from trunkline.kernels.triton.ops import TritonOps

        return TritonOps(device, dtype)
    if device.type != "cpu":
        raise StartupError(f"--kernels cpu cannot run on --device {options.device}.")
    from trunkline.kernels.cpu.ops import CpuOps

    return CpuOps(dtype, options.threads or count_usable_cores())


def _get_triton_ops(ops: Ops) -> "TritonOps | None":
    # Importing the module to compare types would need Triton on a CPU host.
    module = sys.modules.get("trunkline.kernels.triton.ops")
    return ops if module and isinstance(ops, module.TritonOps) else None


def prepare_kernels(ops: Ops, options: EngineOptions, config: ModelConfig, layout: KVLayout) -> None:
    """Self-test and tune the Triton kernels. The slow interpreter does so only if `kernel_tuning_seconds` is set."""
    seconds = options.kernel_tuning_seconds
    if (triton_ops := _get_triton_ops(ops)) and (ops.device.type == "cuda" or seconds is not None):
        from trunkline.worker.autotune.tuner import tune_kernels

        tune_kernels(triton_ops, config, layout, _DEFAULT_TUNING_SECONDS if seconds is None else seconds)
        torch.cuda.empty_cache()


def disable_launch_overlap(ops: Ops) -> None:
    if triton_ops := _get_triton_ops(ops):
        triton_ops.overlaps_launches = False
