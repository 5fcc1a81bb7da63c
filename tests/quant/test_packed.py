"""Cutting and joining packed weights loses nothing."""

import pytest
import torch

from comfyui_quench import QuenchError
from comfyui_quench.kernels import ops
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec
from comfyui_quench.quant.packed import PackedWeight
from support import error


def packed(rows, dtype, **options):
    return fit(torch.randn(rows, 512), [make_spec((rows, 512), "linear", dtype, **options)])


@pytest.mark.parametrize("dtype", ["int8", "uint7", "int3", "float8_e5m2"])
@pytest.mark.parametrize("options", [{}, {"group_size": 32, "svd_rank": 3, "hadamard": True}])
def test_rows_and_columns(dtype, options):
    weight = packed(40, dtype, **options)
    whole = weight.decode()
    assert error(weight.rows(7, 30).decode(), whole[7:30]) < 1e-6
    assert error(weight.columns(256, 512).decode(), whole[:, 256:]) < 1e-6


def test_parts_that_are_alike_join_into_one_segment():
    parts = [packed(8, "uint4", svd_rank=2), packed(16, "uint4"), packed(24, "int8", hadamard=True), packed(8, "int8")]
    joined, whole = PackedWeight.join(parts), torch.cat([part.decode() for part in parts])
    assert [spec.shape[0] for spec in joined.specs] == [24, 24, 8]
    assert error(joined.decode(), whole) < 1e-6 and error(joined.rows(20, 50).decode(), whole[20:50]) < 1e-6
    x, bias = torch.randn(40, 512), torch.randn(56)
    for activations, bound in (("float", 1e-5), ("int8", 0.015)):
        result = ops.linear(x, [], joined.planes, bias, None, dump_specs(joined.specs), activations, "")
        assert error(result, x @ whole.t() + bias) < bound


def test_a_cut_inside_a_group_is_refused():
    with pytest.raises(QuenchError, match="multiples of 64"):
        packed(8, "uint4").columns(0, 100)
