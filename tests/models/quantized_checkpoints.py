"""Rewrites a float checkpoint in a quantized layout. Each encoder returns a module's tensors and their exact values."""

import json
import math
import re
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.pack_quantized import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

# A power of two keeps NVFP4 exact in bfloat16, to which compressed-tensors decodes it.
GLOBAL_SCALE = 2.0**10


def make_compressed_scheme(preset=None, **weights):
    if preset:
        return preset_name_to_scheme(preset, ["Linear"])
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))


def encode_compressed(scheme, weight):
    """Compress and decompress `weight` with compressed-tensors, using scales that differ between groups."""
    arguments, (row_count, column_count) = scheme.weights, weight.shape
    block_rows, block_columns = arguments.block_structure or (1, arguments.group_size or column_count)
    shape = (math.ceil(row_count / block_rows), math.ceil(column_count / block_columns))
    shape = (1,) if arguments.strategy == "tensor" else shape
    max_code = {4: 6, 8: 448}[arguments.num_bits] if arguments.type == "float" else 2 ** (arguments.num_bits - 1)
    scales = torch.empty(shape).uniform_(2, 6) * weight.std() / max_code
    state = {"weight": weight, "weight_scale": scales}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = torch.tensor([GLOBAL_SCALE])
        state["weight_scale"] = (scales * GLOBAL_SCALE).to(torch.float8_e4m3fn).float()
    elif arguments.scale_dtype == torch.uint8:
        state["weight_scale"] = scales.log2().round().exp2()
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.randint(-3, 4, shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)
    tensors = compressor.compress(state, scheme)
    return tensors | {"input_scale": torch.ones(1)}, compressor.decompress(tensors, scheme)[
        "weight"
    ].float().contiguous()


def make_compressed_case(preset=None, **weights):
    scheme = make_compressed_scheme(preset, **weights)
    settings = {"config_groups": {"group_0": scheme.model_dump(mode="json")}, "ignore": ["lm_head", "re:.*gate$"]}
    return partial(encode_compressed, scheme), {"quant_method": "compressed-tensors", **settings}


def encode_native_fp8(weight):
    scheme = make_compressed_scheme(type="float", strategy="block", block_structure=[48, 64])
    tensors, values = encode_compressed(scheme, weight)
    return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}, values


def encode_modelopt_fp8(weight):
    tensors, values = encode_compressed(make_compressed_scheme("FP8"), weight)
    return tensors | {"weight_scale": tensors["weight_scale"][0]}, values


def encode_modelopt_nvfp4(weight):
    tensors, values = encode_compressed(make_compressed_scheme("NVFP4"), weight)
    scales = {"weight_scale": tensors["weight_scale"], "weight_scale_2": torch.tensor(1 / GLOBAL_SCALE)}
    return {"weight": tensors["weight_packed"], **scales}, values


def pack_words(codes, bits, dim):
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits, packed_dim=dim)


def encode_gptq_or_awq(settings, weight):
    """Both formats store the transposed matrix, so every tensor here has inputs or groups as its rows."""
    bits, (out_features, in_features) = settings["bits"], weight.shape
    group_indices = torch.arange(in_features) // (settings["group_size"] if settings["group_size"] > 0 else in_features)
    if settings.get("desc_act"):
        group_indices = group_indices[torch.randperm(in_features)]
    shape = (group_indices.max() + 1, out_features)
    scales = (torch.empty(shape).uniform_(4, 12) * weight.std() / 2**bits).half()
    zero_points = torch.full(shape, 2 ** (bits - 1)) + (not settings.get("sym")) * torch.randint(-3, 4, shape)
    column_scales, column_zero_points = scales[group_indices].float(), zero_points[group_indices]
    codes = (weight.T / column_scales + column_zero_points).round().clamp(0, 2**bits - 1).long()
    values = ((codes - column_zero_points) * column_scales).T.contiguous()
    if settings["quant_method"] == "awq":
        order = torch.arange(out_features).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        packed = {"qweight": pack_words(codes[:, order], 4, 1), "qzeros": pack_words(zero_points[:, order], 4, 1)}
        return packed | {"scales": scales}, values
    stored_zero_points = zero_points - int(settings.get("checkpoint_format") != "gptq_v2")
    packed = {"qweight": pack_words(codes, bits, 0), "qzeros": pack_words(stored_zero_points, bits, 1)}
    return packed | {"scales": scales, "g_idx": group_indices.int()}, values


def make_integer_case(method, bits=4, group_size=64, **settings):
    settings |= {"quant_method": method, "bits": bits, "group_size": group_size}
    return partial(encode_gptq_or_awq, settings), settings


def make_modelopt_settings(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **settings}


# Each case is an encoder and its quantization_config.
CASES = {
    "fp8-block": (encode_native_fp8, {"quant_method": "fp8", "weight_block_size": [48, 64]}),
    "modelopt-fp8": (encode_modelopt_fp8, make_modelopt_settings("FP8")),
    "modelopt-nvfp4": (encode_modelopt_nvfp4, make_modelopt_settings("NVFP4")),
    **{
        f"compressed-{preset}": make_compressed_case(preset)
        for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "W8A8", "W8A16", "NVFP4", "MXFP4")
    },
    "compressed-int4": make_compressed_case(num_bits=4, group_size=64),
    "compressed-int4-asymmetric": make_compressed_case(num_bits=4, group_size=32, symmetric=False),
    "compressed-int4-channel": make_compressed_case(num_bits=4, strategy="channel", symmetric=False),
    "awq": make_integer_case("awq"),
    "gptq-v1": make_integer_case("gptq", sym=False),
    "gptq-v2": make_integer_case("gptq", sym=False, checkpoint_format="gptq_v2"),
    "gptq-symmetric": make_integer_case("gptq", sym=True, group_size=32),
    "gptq-int8-channel": make_integer_case("gptq", bits=8, sym=False, group_size=-1),
    "gptq-activation-order": make_integer_case("gptq", sym=False, group_size=32, desc_act=True),
}


def update_config(model_directory, **changes):
    path = model_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def quantize_checkpoint(model_directory, encoders, settings, extra_tensors=None):
    """Quantize the checkpoint in place, and return a transformers model with the exact values.

    `encoders` maps regular expressions to encoders. The first that matches the end of a module's name applies.
    """
    torch.manual_seed(0)
    path = model_directory / "model.safetensors"
    floats = {name: tensor.clone() for name, tensor in load_file(path).items()}
    quantized = floats | (extra_tensors or {})
    for name, weight in list(floats.items()):
        module = name.removesuffix(".weight")
        encode = next((encode for pattern, encode in encoders.items() if re.search(f"(?:{pattern})$", module)), None)
        if encode:
            tensors, floats[name] = encode(weight)
            del quantized[name]
            quantized |= {f"{module}.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    path.unlink()
    save_file(floats, path, {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32, disable_mmap=True)
    path.unlink()
    save_file(quantized, path)
    if settings:
        update_config(model_directory, quantization_config=settings)
    return model
