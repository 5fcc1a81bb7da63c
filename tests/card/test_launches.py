"""The way from a layer op to the driver, on the null card. It computes no values, so the launches are compared."""

import contextlib
import itertools
import logging
from unittest import mock

import pytest
import torch

from comfyui_quench.kernels import dispatch, ops
from comfyui_quench.kernels.gpu.launch import Launch
from comfyui_quench.kernels.joined import Group, Member
from comfyui_quench.kernels.prologue import Prologue
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.kernels.trace import recording
from comfyui_quench.quant.formats import make_spec
from support.null_card import device, on_null_card


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def weight(name="int8", outputs=384, rotated=True):
    spec = make_spec((outputs, 256), "linear", name, hadamard=rotated)
    return dump_specs((spec,)), [empty(*shape, dtype=dtype) for shape, dtype in spec.planes.values()]


def linear(name, rows, rank=0, outputs=384):
    specs, planes = weight(name, outputs, rotated=rows > 32)
    x, bias, branch = empty(2, rows, 256), empty(outputs), empty(2 + rank * (256 + outputs))
    return [x, *planes, bias], lambda: [ops.linear(x, [], planes, bias, branch, specs, "int8", "layer")]


def joined():
    steps = ("load", 0, 0, 256), ("load", 1, 0, 256), ("mul", 0, 1), ("relu", 2)
    group = Group(
        (Member(weight()[0], "int8", True, False),) * 2,
        Prologue(steps, 3, ((2, "float32"),), 0, 2, 256, "bfloat16", "fused"),
    )
    inputs, weights = (
        [empty(2, 50, 512)[..., 256:], empty(2, 1, 256)],
        [*weight()[1], empty(384), *weight()[1], empty(384)],
    )
    return inputs + weights, lambda: ops.joined_linear(inputs, weights, group.dump(), "q+k")


@contextlib.contextmanager
def launcher_calls():
    from triton.backends.nvidia.driver import CudaLauncher

    calls, real = [], CudaLauncher.__call__

    def noting(self, *arguments):
        calls.append((*arguments[:6], *arguments[9:]))  # without the launch's metadata and hooks
        return real(self, *arguments)

    with mock.patch.object(CudaLauncher, "__call__", noting):
        yield calls


def issued(make):
    """The arguments and results of a call on new tensors, and what Triton's launcher was given."""
    given, call = make()
    with launcher_calls() as calls:
        results = call()
    return [*given, *results], list(itertools.chain(*calls))


def assert_same_launches(typed, raw):
    """`typed` holds tensors where `raw` holds their addresses."""
    (theirs, expected), (ours, found), temporaries = typed, raw, {}
    assert [(t.shape, t.stride(), t.dtype) for t in ours] == [(t.shape, t.stride(), t.dtype) for t in theirs]
    addresses = {old.data_ptr(): new.data_ptr() for old, new in zip(theirs, ours, strict=True)}
    for want, got in zip(expected, found, strict=True):
        if not isinstance(want, torch.Tensor):
            assert got == want
        elif want.data_ptr() in addresses:
            assert got == addresses[want.data_ptr()]
        elif want.numel():
            assert temporaries.setdefault(want.data_ptr(), (got, want.nbytes))[0] == got and got % 16 == 0
    spans = sorted([*temporaries.values(), *((t.data_ptr(), t.nbytes) for t in ours if t.is_contiguous())])
    assert all(start + size <= later for (start, size), (later, _) in itertools.pairwise(spans))


def check_direct_launches_and_recordings():
    backend = dispatch.backend_for(torch.device("cuda", 0))
    cases = [lambda: linear("int8", 70), lambda: linear("uint4", 70), lambda: linear("uint4", 3), joined]
    for make in cases:
        make()[1]()
        with mock.patch.object(backend, "run", lambda layout, tensors, call, *given: call(*given)):
            with mock.patch.object(Launch, "_ready", property(lambda self: {}), create=True):
                typed = issued(make)
            assert any(isinstance(argument, torch.Tensor) for argument in typed[1])
            assert_same_launches(typed, issued(make))
        make()[1]()
        with mock.patch.object(Launch, "__call__", side_effect=AssertionError("the recording was not used")):
            assert_same_launches(typed, issued(make))


def check_that_a_lora_is_never_left_out_of_a_recording():
    for rank, expected in ((0, 0), (8, 1), (0, 0), (5, 1)):
        for _ in range(4):
            with device.recording() as log:
                linear("int8", 70, rank)[1]()
            assert (log.count("cublas"), log.count("quantize"), log.count("matmul_kernel")) == (expected, 1, 1)
        assert not log.waits and not log.count("aten"), "no rank is padded"


def kernel_of(call):
    trace = {}
    with recording(trace):
        call()
    return trace["layer"][0]


def check_that_a_failing_kernel_gives_way_with_one_warning():
    calls = [linear("int8", 70, outputs=outputs)[1] for outputs in (512, 640)]
    assert {kernel_of(call) for call in calls * 3} == {"int8_triton"}
    with device.failing("matmul_kernel"), mock.patch.object(logging.getLogger("comfyui_quench"), "warning") as warning:
        assert {kernel_of(call) for call in calls * 5} == {"int8_int_mm"}
    assert warning.call_count == 1 and "int8_triton" in warning.call_args[0][0]
    call = linear("int8", 70, outputs=768)[1]
    with device.failing("quantize_kernel", sticky=True), pytest.raises(RuntimeError, match="illegal memory access"):
        call()


def check_that_each_row_can_win():
    from support.null_card import patches

    rows = [
        ("uint4", "packed_matmul", "int8_triton_packed", 0),
        ("uint4", "row_scaled", "int8_triton", 1),
        ("int8", "kitchen_quantize", "int8_kitchen_linear", 0),
        ("uint4", "kitchen_cutlass", "int8_kitchen", 1),
    ]
    for index, (name, launch, kernel, unpacked) in enumerate(rows):
        patches.prefer(launch)
        call = linear(name, 70, outputs=1024 + 128 * index)[1]
        call()
        with device.recording() as log:
            assert kernel_of(call) == kernel
        assert log.count(launch) == 1 and log.count("row_scaled") == unpacked and not log.waits
    patches.prefer()


@on_null_card(host=False)
def test_layer_calls():
    with torch.inference_mode():
        check_direct_launches_and_recordings()
        check_that_a_lora_is_never_left_out_of_a_recording()
        check_that_each_row_can_win()
        check_that_a_failing_kernel_gives_way_with_one_warning()
