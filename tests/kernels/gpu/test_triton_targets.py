"""Build machine code for cards that are absent, through the real launch code, and read it. Nothing here runs it."""

import collections
import re

import pytest
import torch

from comfyui_quench.kernels.formats import FORMATS
from comfyui_quench.kernels.operands import LowRank, Rows
from comfyui_quench.kernels.reference import Geometry
from comfyui_quench.kernels.spec import Segment, Spec
from comfyui_quench.quant.formats import WEIGHT_TYPES
from support.gpu import matmul_candidates, needs_triton
from support.gpu_targets import TARGETS, EveryCandidate, assert_fit, compiling, empty, empty_matrix

pytestmark = needs_triton

WIDTH = 3072
slow = pytest.mark.slow
# sm_86 is the card with the most ways to go wrong: no fp8 type, and little shared memory.
ARCHES = [pytest.param(arch, marks=() if arch == "sm_86" else slow) for arch in TARGETS]
WITH_MATRIX_CORES = [param for param in ARCHES if TARGETS[param.values[0]].half]
WIDE_LOAD = r"ld\.global\S*\.v4\.b32|cp\.async\.cg|cp\.async\.bulk|_load_(dwordx4|b128)"


def rows_of(count, columns, dtype):
    return Rows(empty(count, columns, dtype=dtype), *(empty(count, dtype=torch.float32) for _ in range(2)))


def named(built, name):
    return [one for one in built if one.name == f"{name}_kernel"]


def int8_instruction(arch):
    import triton

    before_tcgen05 = arch == "sm_100" and triton.__version__.startswith("3.6")
    return TARGETS["sm_80" if before_tcgen05 else arch].int8


def assert_pipelined(one, instruction):
    """The loop that multiplies also starts asynchronous 16-byte copies, and moves no operand through registers."""
    if "ptx" not in one.kernel.asm:  # AMD has no such copies before gfx950
        assert re.search(WIDE_LOAD, one.code) and not re.search(r"_load_(ubyte|sbyte|u8|i8)", one.code)
        return
    loops = collections.defaultdict(str)  # LLVM's comments name the innermost loop that each block is in
    for block in re.split(r"^(?=\$L__BB|// %bb)", one.code, flags=re.M):
        if found := re.search(r"in Loop: Header=(\w+)", block) or re.search(
            r"(BB\w+):.*Inner Loop Header", block, re.S
        ):
            loops[found[1]] += block
    (loop,) = (body for body in loops.values() if "Inner Loop Header" in body and re.search(instruction, body))
    assert ("cp.async.bulk.tensor" if one.constants.get("TMA") else "cp.async.cg") in loop, one.constants
    assert "ld.global" not in loop and "st.shared" not in loop, one.constants


@pytest.mark.parametrize("arch", ARCHES)
def test_every_matmul_candidate(arch):
    with compiling(arch) as (backend, built):
        assert (backend.refusal("fp8") is None) == (TARGETS[arch].fp8 is not None)
        cases = [(torch.int8, "uint8", int8_instruction(arch)), (backend.fp8_dtype, "float8_e4m3fn", TARGETS[arch].fp8)]
        for codes, name, instruction in cases[: 1 + bool(TARGETS[arch].fp8)]:
            built.clear()
            matrix = empty_matrix((WIDTH, WIDTH), name)
            backend.matmul(rows_of(4096, WIDTH, codes), matrix, empty(WIDTH), None, torch.bfloat16)
            assert_fit(built, arch)
            ours = [name for name in matmul_candidates(backend, codes, torch.bfloat16, WIDTH) if "triton:" in name]
            assert len(named(built, "matmul")) == len(ours) and bool(ours) == bool(instruction)
            assert any(one.constants.get("TMA") for one in built) == (backend.card.sm >= 90)
            assert all(re.search(instruction, one.code) for one in named(built, "packed_matmul"))
            for one in named(built, "matmul"):
                assert re.search(instruction, one.code), one.constants
                assert_pipelined(one, instruction)


@slow
@pytest.mark.parametrize("arch", [arch for arch in TARGETS if TARGETS[arch].int8])
def test_matmuls_at_odd_sizes_in_other_types_and_with_contiguous_weights(arch):
    with compiling(arch) as (backend, built):
        backend.matmul(rows_of(77, 333, torch.int8), empty_matrix((201, 333), "uint8"), None, None, torch.float32)
        if TARGETS[arch].fp8:
            rows = rows_of(77, 333, backend.fp8_dtype)
            backend.matmul(rows, empty_matrix((201, 333), "int8"), None, None, torch.float16)
        backend.contiguous = True
        backend.matmul(rows_of(77, 320, torch.int8), empty_matrix((640, 320), "int8"), None, None, torch.float16)
    assert_fit(built, arch)
    for one in named(built, "matmul"):
        assert re.search(int8_instruction(arch) if one.constants["INTEGER"] else TARGETS[arch].fp8, one.code)


@pytest.mark.parametrize("arch", WITH_MATRIX_CORES)
def test_matmuls_that_unpack_four_bits_on_their_way(arch):
    with compiling(arch) as (backend, built):
        backend.tuner = EveryCandidate("int8_triton_packed", "weight_only_triton:128")
        matrix = empty_matrix((WIDTH, WIDTH), "uint4")
        backend.matmul(rows_of(4096, WIDTH, torch.int8), matrix, empty(WIDTH), None, torch.bfloat16)
        backend.float_matmul(empty(4096, WIDTH), matrix, empty(WIDTH), None)
    assert_fit(built, arch)
    assert {one.name for one in built} == {"packed_matmul_kernel", "weight_only_kernel"}
    assert all(re.search(int8_instruction(arch), one.code) for one in named(built, "packed_matmul"))


@pytest.mark.parametrize("arch", WITH_MATRIX_CORES)
@pytest.mark.parametrize("name", ["w4a8", pytest.param("w6a8", marks=slow)])
def test_grids(arch, name):
    spec = Spec.of(FORMATS[name], (WIDTH, WIDTH))
    matrix = Segment(spec, {key: empty(*size, dtype=dtype) for key, (size, dtype) in spec.planes.items()}).matrix
    with compiling(arch) as (backend, built):
        backend.tuner = EveryCandidate("int8_triton_packed", "weight_only_triton", "row_scaled", "decode")
        backend.matmul(rows_of(4096, WIDTH, torch.int8), matrix, empty(WIDTH), None, torch.bfloat16)
        for count in (1, 4096):
            backend.float_matmul(empty(count, WIDTH), matrix, empty(WIDTH), None)
        backend.row_scaled(matrix, torch.int8)
    assert_fit(built, arch)
    assert {one.name for one in built} >= {"weight_only_kernel", "decode_kernel", "row_scaled_kernel"}


def unpack_every_way(backend, name, dtype=torch.bfloat16, shape=(WIDTH, WIDTH)):
    matrix = empty_matrix(shape, name)
    backend.float_matmul(empty(1, shape[1], dtype=dtype), matrix, empty(shape[0], dtype=dtype), None)
    backend.row_scaled(matrix, torch.int8)


@pytest.mark.parametrize("arch", ARCHES)
def test_activation_and_weight_kernels(arch):
    with compiling(arch) as (backend, built):
        backend.quantize_rows(empty(4096, WIDTH), torch.int8, 0)
        backend.quantize_rows(empty(4096, WIDTH), backend.fp8_dtype, 256)
        backend.rotator(WIDTH, torch.bfloat16, 256, False)(empty(4096, WIDTH), None)
        for name in ("uint4", "float8_e4m3fn"):
            unpack_every_way(backend, name)
    assert_fit(built, arch)
    assert len(named(built, "weight_only")) == (2 if TARGETS[arch].half else 0)
    for one in built:
        assert re.search(WIDE_LOAD, one.code), (one.name, one.constants)
        assert "f8E" not in one.kernel.asm["ttir"], "an fp8 type reached the compiler"
        assert not re.search(r"(mul|fma)\S*\.ftz|denorm_mode_32 [012]", one.code)  # fp8 subnormals decode as fp32 ones
    for one in named(built, "weight_only"):
        assert re.search(TARGETS[arch].half, one.code)
        assert "ptx" not in one.kernel.asm or "cp.async.cg" in one.code


@slow
@pytest.mark.parametrize("arch", TARGETS)
def test_the_heaviest_weight_kernels(arch):
    """Three bit fields, rows at odd addresses, and fp32, which has no matrix instruction."""
    with compiling(arch) as (backend, built):
        unpack_every_way(backend, "uint7", torch.float16)
        unpack_every_way(backend, "uint3", torch.float32, (201, 333))
        backend.quantize_rows(empty(77, 384, dtype=torch.float32), torch.int8, 128)
    assert_fit(built, arch)


@slow
@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_every_type_builds_for_a_card_without_fp8(name):
    with compiling("sm_86") as (backend, built):
        unpack_every_way(backend, name)
    assert_fit(built, "sm_86")


@pytest.mark.parametrize("arch", WITH_MATRIX_CORES)
def test_conv(arch):
    with compiling(arch) as (backend, built):
        geometry, matrix = (
            Geometry((3, 3), (1, 1), (1, 1), (1, 1), 1),
            empty_matrix((320, 320, 3, 3), "int8", 0, "conv"),
        )
        backend.int8_conv(empty(2, 320, 64, 64), matrix, empty(320), geometry)
        backend.decode_conv(matrix, torch.float16, 9)
    assert_fit(built, arch)
    (one,) = named(built, "conv")
    assert re.search(int8_instruction(arch), one.code)
    assert_pipelined(one, int8_instruction(arch))


@slow
@pytest.mark.parametrize("arch", [param.values[0] for param in WITH_MATRIX_CORES])
@pytest.mark.parametrize("channels", [24, 128])
def test_conv3d_with_zero_points(arch, channels):
    with compiling(arch) as (backend, built):
        geometry = Geometry((3, 3, 3), (1, 2, 2), (0, 1, 1), (1, 1, 1), 1)
        matrix = empty_matrix((96, channels, 3, 3, 3), "uint8", 0, "conv")
        backend.int8_conv(empty(1, channels, 5, 30, 54), matrix, empty(96), geometry)
    assert_fit(built, arch)


def test_no_row_count_and_no_rank_compiles_anything_new():
    def layer(count, rank):
        low_rank = LowRank(empty(count, rank), empty(WIDTH, rank)) if rank else None
        if count < 32:
            backend.float_matmul(empty(count, WIDTH), empty_matrix((WIDTH, WIDTH), "uint4"), empty(WIDTH), low_rank)
        else:
            rows = backend.quantize_rows(empty(count, WIDTH), torch.int8, 0)
            backend.matmul(rows, empty_matrix((WIDTH, WIDTH), "uint8"), empty(WIDTH), low_rank, torch.bfloat16)

    with compiling("sm_86") as (backend, built):
        layer(1, 0)
        layer(4096, 0)
        first = len(built)
        for count, rank in [(2, 1), (16, 16), (31, 48), (32, 4), (77, 16), (513, 256), (21825, 0), (1_000_001, 17)]:
            layer(count, rank)
    assert len(built) == first


@pytest.mark.parametrize("arch", ["sm_86", pytest.param("gfx1100", marks=slow), pytest.param("sm_90", marks=slow)])
def test_offsets_that_can_pass_two_to_the_31_are_multiplied_in_64_bits(arch):
    """Every size but the count of rows is a run-time argument too, so these are the kernels of any other size."""
    with compiling(arch) as (backend, built):
        rows = backend.quantize_rows(empty(1 << 20, WIDTH), torch.int8, 0)
        backend.matmul(rows, empty_matrix((WIDTH, WIDTH), "uint8"), empty(WIDTH), None, torch.bfloat16)
        geometry, matrix = (
            Geometry((3, 3), (1, 1), (1, 1), (1, 1), 1),
            empty_matrix((320, 320, 3, 3), "int8", 0, "conv"),
        )
        backend.int8_conv(empty(2, 320, 2048, 2048), matrix, empty(320), geometry)
        unpack_every_way(backend, "uint4")
    assert_fit(built, arch)
    assert {one.name for one in built} == {
        f"{name}_kernel"
        for name in ("quantize", "matmul", "packed_matmul", "finish", "conv", "weight_only", "decode", "row_scaled")
    }
    for one in built:
        # An offset into a matrix is a column of row numbers times a stride, and ends up added to a pointer.
        text = one.kernel.asm["ttir"]
        narrow = re.findall(r"(%\S+) = arith\.muli .* : tensor<(?:\d+x1|1x\d+)xi32>", text)
        assert not narrow, (one.name, narrow)
        assert re.search(r"tt\.addptr .*xi64>", text)
