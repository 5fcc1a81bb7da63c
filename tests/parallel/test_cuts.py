"""Dividing tokens, weights and ranks, without any worker."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfyui_quench import QuenchError
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.parallel.shards import Slice, check_groups, cut_weight, in_one_buffer, part_of
from comfyui_quench.parallel.sizes import Sizes
from comfyui_quench.parallel.tokens import Tokens
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec
from comfyui_quench.quant.layers import Kernel
from comfyui_quench.quant.packed import PackedWeight
from support import error
from support.formats import random_weight


@given(st.lists(st.integers(0, 20), min_size=1, max_size=3), st.integers(1, 8))
def test_every_token_is_real_on_exactly_one_part(runs, parts):
    tokens = Tokens(tuple(runs), parts)
    assert sorted(tokens.positions[tokens.real].tolist()) == list(range(sum(runs)))
    whole = torch.full((sum(runs),), -1)
    for part in range(parts):
        for where, own in tokens.pieces(part):
            whole[where] = tokens.positions[part, own]
    assert whole.tolist() == list(range(sum(runs)))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("int8", {}),
        ("uint4", dict(group_size=32)),
        ("int5", dict(group_size=32, svd_rank=4, hadamard=True)),
        ("uint3", dict(group_size=-1)),
    ],
)
def test_a_rank_gets_exactly_its_ranges_of_a_packed_weight(dtype, options, dim):
    parts = [
        fit(torch.randn(rows, 1024), [make_spec((rows, 1024), "linear", dtype, **options)], "w") for rows in (600, 424)
    ]
    weight = PackedWeight(parts[0].segments + parts[1].segments)
    cut = Slice(dim, [range(256), range(512, 768)], None)
    own = cut_weight(weight, cut)
    assert error(own.decode(), cut.of(weight.decode())) < 1e-6
    assert own.nbytes < 0.6 * weight.nbytes


@pytest.mark.parametrize("name", ["int8", "w4a8", "Q4_K", "MXFP8"])
def test_ranks_that_share_a_rotation_or_a_superblock_sum_to_the_whole(name):
    weight, x = random_weight(name, (24, 1280)), torch.randn(5, 1280)
    up, down = torch.randn(24, 2), torch.randn(2, 1280) / 100
    total = 0
    for rank in range(4):
        cut = Slice(1, [range(80 * rank, 80 * rank + 80), range(320 + 240 * rank, 560 + 240 * rank)], None)
        check_groups("linear2", weight.specs, cut, 4)
        own = cut_weight(weight, cut)
        part = part_of(dump_specs(own.specs), None, [(up, down)], Kernel("float", ""), cut, (rank, 4), torch.float32)
        held = in_one_buffer({"own": own})
        part.bind(held.buffer.view(), held.places["own"])
        total = total + part(cut.of(x))
    assert error(total, x @ (weight.decode() + up @ down).t()) < 1e-5


def test_a_cut_inside_a_group_is_refused():
    with pytest.raises(QuenchError, match=r"tp_size 4 would cut ffn\.2 inside .* 64 channels.*group_size"):
        check_groups("ffn.2", [make_spec((8, 384), "linear", "uint4", group_size=64)], Slice(1, [range(96)], "sum"), 4)


@given(st.lists(st.integers(1, 4), min_size=5, max_size=5), st.integers(1, 2))
def test_sizes_multiply_and_each_rank_has_one_place(sizes, cfg):
    sizes = Sizes(cfg, *sizes)
    grid = sizes.grid(144)
    ranks = [
        rank for replica in range(grid.replicas) for part in range(grid.parts) for rank in grid.ranks(replica, part)
    ]
    assert ranks == list(range(math.prod(vars(sizes).values())))
    assert 144 % (grid.ulysses * grid.tp) == 0 and grid.parts % grid.fsdp == 0


@pytest.mark.parametrize("sizes", [dict(tp_size=0), dict(ring_size=1.5), dict(dp_size=True), dict(cfg_size=3)])
def test_a_bad_size_is_named(sizes):
    with pytest.raises(QuenchError, match=f"^{next(iter(sizes))}"):
        Sizes.parse(**sizes)
