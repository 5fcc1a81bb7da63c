"""The C attention kernel, against the formula in float64."""

import functools
import math
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfyui_quench.kernels.attention import cpu
from comfyui_quench.kernels.attention.kernel import Inputs
from comfyui_quench.kernels.attention.pytorch import sdpa
from comfyui_quench.kernels.cpu import build
from support import ROOT, error
from support.attention import MASKS, formula, make_inputs
from support.cpu import BUILDS, DTYPES, FLAGS, compiler

BOUNDS = {torch.float32: 1e-3, torch.float16: 1e-3, torch.bfloat16: 3e-3}
x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")


@functools.cache
def built(name="native"):
    return cpu.CpuAttention(compiler(), FLAGS[name])


@pytest.mark.parametrize("name", BUILDS)
@given(
    queries=st.integers(16, 150),
    keys=st.one_of(st.integers(16, 40), st.integers(120, 530)),
    width=st.sampled_from([3, 8, 37, 40, 64, 128]),
    mask=st.sampled_from(MASKS),
    dtype=st.sampled_from(DTYPES),
    heads=st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]),
)
def test_any_shape_mask_and_type(name, queries, keys, width, mask, dtype, heads):
    torch.manual_seed(queries * keys)
    x = make_inputs(queries, keys, width, mask, dtype, heads)
    before = [part.clone() for part in x[:3]]
    out = built(name)(x)
    assert out.dtype == dtype and error(out, formula(x)) < BOUNDS[dtype]
    assert all(map(torch.equal, before, x))


@pytest.mark.parametrize("value_width", [5, 200])
def test_values_of_another_width(value_width):
    x = make_inputs(20, 300, 64)._replace(v=torch.randn(2, 2, value_width, 300).mT)
    assert error(built()(x), formula(x)) < 1e-3


@pytest.mark.parametrize("width", [8, 128, 512])
def test_the_largest_possible_sums_do_not_overflow(width):
    """Queries lie along the keys, and every weight and value of a block is at its largest."""
    signs = torch.tensor([1.0, -1.0]).repeat(256)[None, None, :, None]
    ones = torch.ones(1, 1, 512, width)
    x = Inputs(ones[:, :, :16], ones * signs, ones * (2 + signs), None, 1 / width)
    for case in (x, x._replace(scale=0.0, v=ones), x._replace(scale=0.0, v=-ones)):
        assert error(built()(case), formula(case)) < 1e-3


HARD = {
    "keys far off centre": lambda x: x._replace(k=x.k + 300),
    "sharp": lambda x: x._replace(scale=8 * x.scale),
    "tiny values": lambda x: x._replace(v=x.v * 1e-12),
    "huge values": lambda x: x._replace(v=x.v * 1e12),
    "one loud channel": lambda x: x._replace(q=x.q * torch.tensor([30.0] + [1] * 63)),
    "a sink": lambda x: x._replace(mask=torch.eye(1, 2000)[None, None] * 9, v=x.v * (torch.arange(2000) > 0)[:, None]),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_inputs(case):
    x = HARD[case](make_inputs(32, 2000, 64, heads=(1, 1)))
    assert error(built()(x), formula(x)) < (2e-2 if case == "a sink" else 2e-3)


def test_zeros_and_rows_of_the_lowest_number_are_as_in_torch():
    x = make_inputs(16, 300, 32)
    lowest = torch.full((1, 1, 1, 300), torch.finfo(torch.float32).min)
    for case in (x._replace(q=x.q * 0), x._replace(k=x.k * 0), x._replace(mask=lowest)):
        assert error(built()(case), sdpa(case)) < 1e-3
    assert not built()(x._replace(v=x.v * 0)).any()


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("part", range(4))
def test_a_nan_is_never_rounded_away(name, part, bad):
    x = make_inputs(20, 300, 40, "full", heads=(1, 1))
    x[part][0, 0, 7, 5] = bad
    assert not built(name)(x)[0, 7].isfinite().all()


def test_threads_do_not_change_the_result():
    x, threads = make_inputs(300, 100, 32), torch.get_num_threads()
    expected = built()(x)
    torch.set_num_threads(3)
    try:
        assert torch.equal(built()(x), expected)
    finally:
        torch.set_num_threads(threads)


@x86_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "instruction", "count"),
    [
        ("-march=cascadelake", r"vpdpwssd\s+%zmm", 32),
        ("-march=skylake -mavxvnni", r"\{vex\} vpdpwssd\s+%ymm", 16),
        ("-march=skylake-avx512", r"vpmaddwd\s+%zmm", 16),
        ("-march=haswell", r"vpmaddwd\s+%ymm", 8),
    ],
)
def test_the_inner_loops_keep_their_sums_in_registers(flags, instruction, count, tmp_path):
    listing = tmp_path / "attention.s"
    command = [*compiler(), *build.FLAGS, *flags.split(), "-fPIC", "-Wall", "-Werror"]
    subprocess.run([*command, "-S", str(cpu.SOURCE), "-o", str(listing)], check=True)
    subprocess.run([*compiler(), "-c", str(listing), "-o", str(tmp_path / "attention.o")], check=True)
    for name in ("score", "weigh"):
        function = re.search(rf"^{name}[\w.]*:.*?\.cfi_endproc", listing.read_text(), re.DOTALL | re.MULTILINE)[0]
        blocks = re.split(r"^\.L\w+:|\tj\w+\t.*$", function, flags=re.MULTILINE)
        (loop,) = (block for block in blocks if re.search(instruction, block))
        assert len(re.findall(instruction, loop)) == count
        assert "%rsp" not in loop and not re.search(r"vmov\w+\s+%[yz]mm\d+, [^%]", loop)  # nothing is stored


@x86_linux
@pytest.mark.slow
def test_no_buffer_is_overrun(tmp_path):
    asked = subprocess.run([*compiler(), "-print-file-name=libasan.so"], capture_output=True, text=True)
    if not Path(runtime := asked.stdout.strip()).is_absolute():
        pytest.skip("the compiler has no address sanitizer")
    (wrapper := tmp_path / "cc").write_text(
        f'#!/bin/sh\nLD_PRELOAD= exec {compiler()[0]} "$@" -O1 -fsanitize=address\n'
    )
    wrapper.chmod(0o755)
    environment = {"CC": str(wrapper), "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run(
        [sys.executable, "-I", "-m", "pytest", "-qxs", "-pno:cacheprovider", "-k", "any_shape or width", __file__],
        cwd=ROOT,
        env=os.environ | environment | {"QUENCH_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:3000]
    assert all(b"__asan_report" in library.read_bytes() for library in (tmp_path / "cpu").iterdir())
