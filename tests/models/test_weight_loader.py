"""Tests that sharding, padding and fusing keep every value of a quantized matrix."""

import random
from functools import partial

import pytest
import torch

from trunkline.kernels.quantization.weight_format import (
    MXFP4,
    NVFP4,
    Q4_0,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_0,
    CodeType,
    OffsetType,
    ScaleType,
    WeightFormat,
)
from trunkline.kernels.reference.ops import ReferenceOps
from trunkline.kernels.reference.weights import unpack_weight
from trunkline.models.loader import weight_loader
from trunkline.models.loader.matrix_layout import (
    PaddedHeads,
    get_column_alignment,
    get_stored_size,
    select_column_format,
    shard_axis,
)
from trunkline.models.loader.matrix_transforms import dequantize_matrix
from trunkline.models.loader.random_source import RandomSource
from trunkline.models.loader.weight_loader import WeightLoader

OPS = ReferenceOps(torch.device("cpu"), torch.float32)
FP8_BLOCK = WeightFormat(CodeType.FP8, 128, ScaleType.FP32)
AWQ = WeightFormat(CodeType.INT4, 128, ScaleType.FP16, OffsetType.ZERO_POINT)
FORMATS = [
    *(None, Q8_0, Q4_K, Q6_K, MXFP4, NVFP4, FP8_BLOCK, AWQ),
    *(AWQ._replace(group_size=0), FP8_BLOCK._replace(group_size=0), FP8_BLOCK._replace(group_size=48)),
]


class RecordingSource(RandomSource):
    def __init__(self, shapes, formats):
        super().__init__(shapes, formats.get, OPS.device, torch.float32, 0)
        self.reads = []

    def read_matrix(self, name, rows, columns, expert=None):
        self.reads.append((rows, columns))
        assert columns.start % get_column_alignment(self.get_format(name)) == 0
        return super().read_matrix(name, rows, columns, expert)

    def get_values(self, name):
        *expert_count, row_count, column_count = self._shapes[name]
        read = partial(super().read_matrix, name, slice(0, row_count), slice(0, column_count))
        if expert_count:
            return torch.stack([dequantize_matrix(read(expert)) for expert in range(*expert_count)])
        return dequantize_matrix(read())


def make_random_axis():
    """Return an axis of 768 stored elements."""
    head_dim = random.choice([24, 48, 64, 96, 256])
    num_heads, padded_head_dim = 768 // head_dim, 1 << (head_dim - 1).bit_length()
    half = range(head_dim // 2)
    channels = random.choice([range(head_dim), [*half, *(padded_head_dim // 2 + index for index in half)]])
    first_head, last_head = sorted(random.choices(range(num_heads), k=2))
    start, stop = sorted(random.sample(range(0, 769, random.choice([2, 16, 32, 256])), 2))
    heads = PaddedHeads(num_heads, padded_head_dim, channels)
    return random.choice(
        [(heads,), (heads._replace(local_heads=range(first_head, last_head + 1)),), shard_axis(768, range(start, stop))]
    )


def pad_rows(x, axis):
    (heads,) = axis
    padded = x.new_zeros(heads.num_heads, heads.padded_head_dim, x.shape[1])
    padded[:, list(heads.channel_indices)] = x.unflatten(0, (heads.num_heads, -1))
    return padded[list(heads.loaded_heads)].flatten(0, 1)


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_sharded_and_padded_matrix_is_exact(monkeypatch, weight_format):
    monkeypatch.setattr(weight_loader, "_CHUNK_ELEMENTS", 4000)
    quantized_count = 0
    for _ in range(25):
        inputs, outputs = make_random_axis(), (PaddedHeads(4, 8, [0, 1, 4, 5, 2, 6], range(random.randrange(4), 4)),)
        source = RecordingSource({"a.weight": (get_stored_size(outputs), 768)}, {"a.weight": weight_format})
        layer = WeightLoader(source, OPS).load_linear([("a", outputs)], inputs)
        expected = pad_rows(pad_rows(source.get_values("a.weight"), outputs).T, inputs).T
        assert torch.equal(unpack_weight(layer, torch.float32), expected)
        quantized_count += layer.format is not None
    assert bool(quantized_count) == bool(weight_format)


@pytest.mark.parametrize(
    ("stored_format", "inputs", "expected"),
    [
        (AWQ, 576, AWQ),
        (AWQ, 88, None),
        (AWQ, shard_axis(1024, range(192, 384)), AWQ._replace(group_size=64)),
        (AWQ, (PaddedHeads(4, 128, range(96)),), AWQ._replace(group_size=32)),
        (AWQ, (PaddedHeads(16, 32, range(24)),), None),
        (Q4_K, shard_axis(1024, range(256, 512)), Q4_K),
        (Q4_K, shard_axis(1024, range(128, 384)), None),
        (Q6_K, shard_axis(1024, range(128, 384)), Q6_K._replace(scale_type=ScaleType.FP32)),
    ],
)
def test_split_groups_select_the_smallest_exact_format(stored_format, inputs, expected):
    assert select_column_format(stored_format, inputs) == expected


def test_shard_reads_only_its_own_range():
    source = RecordingSource({"a.weight": (64, 512)}, {"a.weight": AWQ})
    WeightLoader(source, OPS).load_linear([("a", shard_axis(64, range(10, 30)))], shard_axis(512, range(256, 384)))
    assert source.reads == [(slice(10, 30), slice(256, 384))]


def test_shard_skips_other_ranks_rows_between_its_parts():
    source = RecordingSource({"a.weight": (96, 32)}, {})
    outputs = (PaddedHeads(4, 8, range(8), range(1, 2)), PaddedHeads(8, 8, range(8), range(2, 4)))
    WeightLoader(source, OPS).load_linear([("a", outputs)], 32)
    assert [rows for rows, _ in source.reads] == [slice(8, 16), slice(48, 64)]


def test_fused_projections_keep_their_own_formats():
    formats = {"q.weight": Q4_K, "k.weight": Q4_K, "v.weight": Q6_K, "z.weight": None}
    source = RecordingSource(dict.fromkeys(formats, (8, 256)), formats)
    fused = WeightLoader(source, OPS).load_fused_linear([(name, 8) for name in "qkvz"], 256, selected_rows=[6, 1])
    assert [layer.format for layer, _ in fused.parts] == [Q4_K, Q6_K, None]
    x, out = torch.randn(3, 256), torch.empty(3, 26)
    fused.run(OPS, x, out)
    torch.testing.assert_close(out, x @ torch.cat([*map(source.get_values, formats)])[[6, 1, *range(8, 32)]].T)


@pytest.mark.parametrize(
    ("gate", "up", "expected"), [(Q4_K, Q5_K, Q5_K), (Q8_0, Q4_0, Q8_0), (Q4_K, Q6_K, None), (None, MXFP4, None)]
)
def test_gate_and_up_in_different_formats_share_an_exact_one(gate, up, expected):
    formats = {"gate.weight": gate, "up.weight": up}
    source = RecordingSource(dict.fromkeys(formats, (3, 8, 256)), formats)
    loader = WeightLoader(source, OPS)
    layer = loader.load_linear([("gate", 8), ("up", 8)], 256, gated=True, expert_count=3)
    assert layer.format == expected and ("up" in loader.dequantized_modules) == (expected is None)
    assert torch.equal(unpack_weight(layer, torch.float32), torch.cat([*map(source.get_values, formats)], 1))
