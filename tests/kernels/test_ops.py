"""The ops keep torch.library's contract, and the stored decisions survive damage."""

import pytest
import torch

from comfyui_quench.kernels import ops, store, switches
from comfyui_quench.kernels.branch import pack_branch
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec


def operands(shape, kind, dtype):
    weight = fit(torch.randn(shape), [make_spec(shape, kind, dtype)])
    factors = torch.randn(shape[0], 2), torch.randn(2, torch.Size(shape[1:]).numel())
    return weight.planes, torch.randn(shape[0]), pack_branch([factors], torch.float32, "cpu"), dump_specs(weight.specs)


@pytest.mark.parametrize(("activations", "dtype"), [("float", "uint4"), ("int8", "int8"), ("fp8", "float8_e4m3fn")])
def test_fakes_match_the_real_ops(activations, dtype):
    def check(op, *args):
        assert set(torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor")).values()) == {
            "SUCCESS"
        }

    x, linear, conv = (
        torch.randn(2, 20, 64),
        operands((24, 64), "linear", dtype),
        operands((8, 16, 3, 3), "conv", dtype),
    )
    check(ops.quantize_rows, x, linear[3], activations)
    check(ops.linear, x, [], *linear, activations, "")
    check(ops.decode, conv[0], conv[2], conv[3], torch.bfloat16, "")
    image = torch.randn(2, 16, 9, 8).to(memory_format=torch.channels_last)
    check(ops.conv, image, *conv, [2, 1], [1, 0], [1, 2], 1, activations.replace("fp8", "float"), "")


@pytest.mark.parametrize(
    ("text", "expected"), [("0", False), ("False", False), (" NO ", False), ("1", True), ("yes", True), ("", None)]
)
def test_switches(text, expected, monkeypatch):
    monkeypatch.setenv(switches.TRITON_MM, text)
    assert switches.switch(switches.TRITON_MM) is expected


def test_a_decision_is_made_once_unless_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("QUENCH_CACHE_DIR", str(tmp_path))
    assert [store.remembered("key", lambda value=value: value) for value in (1, 2)] == [1, 1]
    next(tmp_path.rglob("*.json")).write_text("[")
    assert store.remembered("key", lambda: 3) == 3
