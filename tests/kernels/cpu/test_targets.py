"""What can be shown about CPUs that are not here, and that no kernel leaves its buffers."""

import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from comfyui_quench.kernels.cpu import build
from support import ROOT
from support.cpu import compiler

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"),
]

AVX512 = "-mavx512f -mavx512bw -mavx512vl -mavx512dq"


@pytest.mark.parametrize(
    ("flags", "variant", "instruction", "count"),
    [
        (f"-march=znver2 {AVX512} -mavx512vnni", "vnni512", r"vpdpbusd\s+%zmm", 96),
        ("-march=cascadelake", "vnni512", r"vpdpbusd\s+%zmm", 96),
        ("-march=skylake -mavxvnni", "vnni256", r"\{vex\} vpdpbusd\s+%ymm", 48),
        ("-march=skylake-avx512", "avx512", r"vpmaddwd\s+%zmm", 32),
        ("-march=haswell", "avx2", r"vpmaddwd\s+%ymm", 16),
    ],
)
def test_the_inner_loop_has_its_instruction_and_keeps_its_sums_in_registers(
    flags, variant, instruction, count, tmp_path
):
    listing = tmp_path / "kernels.s"
    command = [*compiler(), *build.FLAGS, *flags.split(), "-fPIC", "-Wall", "-Werror"]
    subprocess.run([*command, "-S", str(build.SOURCE), "-o", str(listing)], check=True)
    subprocess.run([*compiler(), "-c", str(listing), "-o", str(tmp_path / "kernels.o")], check=True)
    text = listing.read_text()
    assert f'"{variant}"' in text
    function = re.search(r"^multiply_tile[\w.]*:.*?\.cfi_endproc", text, re.DOTALL | re.MULTILINE)[0]
    (loop,) = (
        block
        for block in re.split(r"^\.L\w+:|\tj\w+\t.*$", function, flags=re.MULTILINE)
        if re.search(instruction, block)
    )
    assert len(re.findall(instruction, loop)) == count
    assert "%rsp" not in loop and not re.search(r"vmov\w+\s+%[yz]mm", loop)  # no spill, and no copy of a register


def test_the_kernel_tests_pass_under_the_address_sanitizer(tmp_path):
    asked = subprocess.run([*compiler(), "-print-file-name=libasan.so"], capture_output=True, text=True)
    if not Path(runtime := asked.stdout.strip()).is_absolute():
        pytest.skip("the compiler has no address sanitizer")
    wrapper = tmp_path / "cc"  # last, so that its -O1 holds: the checks take long to optimize
    wrapper.write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec {shlex.join(compiler())} "$@" -O1 -fsanitize=address\n')
    wrapper.chmod(0o755)
    environment = {"CC": str(wrapper), "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "OMP_NUM_THREADS": "1"}
    tests = Path(__file__).with_name("test_kernels.py")
    done = subprocess.run(
        [sys.executable, "-I", "-m", "pytest", "-qxs", "-p", "no:cacheprovider", str(tests)],
        cwd=ROOT,
        env=os.environ | environment | {"QUENCH_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:3000]
    assert all(b"__asan_report" in library.read_bytes() for library in (tmp_path / "cpu").iterdir())
