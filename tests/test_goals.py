"""Quench Optimize's decision, for made-up cards and models of real sizes."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_quench.goals import FP8, GOALS, Decision, Link, Machine, Model, decide

GB = 10**9


def card(room, **facts):
    return Machine("a card", "cuda", int(room * GB), **facts)


def sizes(weights):
    bits = {"int8": 8, FP8: 8, "w6a8": 6.5, "uint5": 5.25, "w4a8": 4.5}
    return {dtype: int(weights * count / 8) for dtype, count in bits.items()}


CPU = Machine("cpu", "cpu")
SLOW_INT8 = card(80, no_int8="int8 is slow", no_fp8=None)
FLUX = Model(24 * GB, sizes(12 * GB), operations=53e12, largest_block=0.03)
QWEN = Model(41 * GB, sizes(20.5 * GB), operations=56e12, largest_block=0.017)
RTX_4070 = Link(12e9, 165e12, 24 * GB, 16 * GB)
RTX_5090 = RTX_4070._replace(speed=610e12)
UNET = Model(5 * GB, sizes(2.5 * GB))
FP8_FILE = replace(FLUX, size=12 * GB, bits=8)
INT8_FILE = replace(FP8_FILE, packed=True)
COMFY_INT8 = replace(INT8_FILE, adopted=True)
UINT4_FILE = replace(INT8_FILE, size=7 * GB, bits=4.6)
GGUF = Model(7 * GB, {}, foreign=True)

# fmt: off
TABLE = [
    # goal, machine, model: weights matmul compile attention offload
    ("balanced", card(22), FLUX, "int8 auto blocks kept off"),
    ("balanced", card(12), FLUX, "int8 auto blocks kept off"),
    ("balanced", card(10.5), FLUX, "w6a8 auto blocks kept off"),
    ("balanced", card(8), FLUX, "uint5 auto blocks kept off"),
    ("balanced", card(7), FLUX, "uint5 auto blocks kept blocks"),
    ("balanced", card(0), FLUX, "uint5 auto blocks kept blocks"),
    ("balanced", card(10, link=RTX_4070), FLUX, "int8 auto blocks kept blocks"),
    ("fastest", card(10, link=RTX_4070), FLUX, "int8 auto blocks auto blocks"),
    ("smallest", card(10, link=RTX_4070), FLUX, "w4a8 auto blocks kept off"),
    ("balanced", card(10, link=RTX_4070), INT8_FILE, "kept kept blocks kept blocks"),
    ("balanced", card(10, link=RTX_4070), QWEN, "uint5 auto blocks kept blocks"),
    ("balanced", card(7, link=RTX_4070), FLUX, "w6a8 auto blocks kept blocks"),
    ("balanced", card(10, link=RTX_5090), FLUX, "w6a8 auto blocks kept off"),
    ("balanced", card(10, link=RTX_4070._replace(ram=8 * GB)), FLUX, "w6a8 auto blocks kept off"),
    ("balanced", card(10, link=RTX_4070._replace(pinnable=2 * GB)), FLUX, "w6a8 auto blocks kept off"),
    ("balanced", card(10, link=RTX_4070), replace(FLUX, blocks=False), "w6a8 auto off kept off"),
    ("fastest", card(22), FLUX, "int8 auto blocks auto off"),
    ("fastest", card(7), FLUX, "w4a8 auto blocks auto off"),
    ("fastest", card(3), FLUX, "w4a8 auto blocks auto blocks"),
    ("smallest", card(80), FLUX, "w4a8 auto blocks kept off"),
    ("smallest", card(3), FLUX, "w4a8 auto blocks kept blocks"),
    ("closest", card(80), FLUX, "int8 off blocks kept off"),
    ("closest", card(7), FLUX, "int8 off blocks kept blocks"),
    ("balanced", card(22), UNET, "int8 auto blocks kept off"),
    ("fastest", card(22), UNET, "int8 auto blocks auto off"),
    ("fastest", card(22, no_int8="no Triton"), UNET, "int8 auto blocks auto off"),
    ("fastest", card(22, no_fp8=None), FLUX, "int8 auto blocks auto off"),
    ("fastest", SLOW_INT8, FLUX, f"{FP8} auto blocks auto off"),
    ("balanced", SLOW_INT8, FLUX, "int8 auto blocks kept off"),
    ("balanced", card(22, no_compiler="no Triton"), FLUX, "int8 auto off kept off"),
    ("balanced", CPU, FLUX, "int8 auto off kept off"),
    ("fastest", CPU, FLUX, "int8 auto blocks auto off"),
    ("fastest", replace(CPU, no_compiler="no g++"), FLUX, "int8 auto off auto off"),
    ("fastest", Machine("mps", "mps", no_int8="no kernels"), FLUX, "int8 auto off auto off"),
    ("balanced", card(22), replace(FLUX, blocks=False), "int8 auto off kept off"),
    ("balanced", card(22), FP8_FILE, "int8 auto blocks kept off"),
    ("closest", card(7), FP8_FILE, "kept kept blocks kept blocks"),
    ("balanced", card(22), INT8_FILE, "kept kept blocks kept off"),
    ("balanced", card(10.5), INT8_FILE, "w6a8 auto blocks kept off"),
    ("smallest", card(22), INT8_FILE, "w4a8 auto blocks kept off"),
    ("balanced", card(10.5), COMFY_INT8, "kept kept blocks kept blocks"),
    ("fastest", card(5), COMFY_INT8, "kept kept blocks auto blocks"),
    ("smallest", card(22), COMFY_INT8, "w4a8 auto blocks kept off"),
    ("closest", card(22), INT8_FILE, "kept off blocks kept off"),
    ("smallest", card(22), UINT4_FILE, "kept kept blocks kept off"),
    ("balanced", card(5), UINT4_FILE, "kept kept blocks kept blocks"),
    ("balanced", card(22), GGUF, "kept kept off kept off"),
    ("balanced", card(5), GGUF, "kept kept off kept off"),
    ("smallest", card(5), replace(INT8_FILE, settled=frozenset({"weights"})), "kept kept blocks kept blocks"),
    ("fastest", card(5), replace(FLUX, settled=frozenset(Decision._fields[2:])), "w4a8 auto kept kept kept"),
]
# fmt: on


@pytest.mark.parametrize(("goal", "machine", "model", "expected"), TABLE)
def test_choices(goal, machine, model, expected):
    assert [choice.value for choice in decide(goal, machine, model)] == expected.split()


def test_reasons_give_the_cause():
    decision = decide("balanced", card(7, no_int8="Triton is missing", no_compiler="pip install triton"), FP8_FILE)
    assert decision.weights.reason == (
        "12.0 GB become 7.9 GB; 8 bits (12.0 GB) do not fit and would wait for streaming, and balanced goes no lower; "
        "they were quantized already, so the two errors add up"
    )
    assert "Triton is missing" in decision.matmul.reason and decision.compile.reason == "pip install triton"
    assert "7.9 GB exceed the 7.0 GB" in decision.offload.reason
    streamed = decide("balanced", card(10, link=RTX_4070), FLUX).offload.reason
    assert streamed.endswith("streaming the rest should take 227 ms, behind 321 ms or more of compute")


@given(
    st.sampled_from(GOALS),
    st.sampled_from([FLUX, UNET, FP8_FILE, INT8_FILE, UINT4_FILE]),
    st.floats(0, 15),
    st.sampled_from([None, RTX_4070]),
)
def test_more_room_never_costs_bits_and_only_what_does_not_fit_is_offloaded(goal, model, room, link):
    tight, roomy = (decide(goal, card(each, link=link), model) for each in (room, room + 1))
    size, larger = (model.sizes.get(each.weights.value, model.size) for each in (tight, roomy))
    assert size <= larger <= model.size
    assert (tight.offload.value == "blocks") == (size > card(room).room)
