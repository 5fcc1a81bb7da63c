"""Each era of the format, written and decoded by a real release from PyPI."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from comfyui_quench.kernels.store import cache_dir
from comfyui_quench.quant.checkpoint import open_checkpoint
from support import error, sdnq_files
from support.checkpoints import NO_COMPILE, check_case, edit_json
from support.sdnq_files import MATMUL, read_case

pytestmark = pytest.mark.slow

SVD = {"use_svd": True, "svd_rank": 32}
INTEGERS = [
    {"weights_dtype": dtype} | mode
    for dtype in ("int8", "uint8", "int6", "uint6", "int4", "uint4", "uint3", "int2", "float8_e4m3fn")
    for mode in ({}, MATMUL, SVD, {"group_size": 16}, {"group_size": -1} | SVD | MATMUL)
]
# No type with one exponent bit: the readers of 0.1.6 to 0.2.1 decode its zero as one.
FLOATS = [
    {"weights_dtype": dtype} | mode
    for dtype in ("fp4", "fp5", "float6_e3m3fnu", "float8_e3m4fn")
    for mode in ({}, MATMUL)
]
DYNAMIC = [
    {"weights_dtype": "uint4", "use_dynamic_quantization": True, "dynamic_loss_threshold": 1e-3} | mode
    for mode in ({}, {"use_svd": True, "svd_rank": 8} | MATMUL)
]
ROTATED = [
    {"weights_dtype": dtype, "use_hadamard": True} | mode
    for dtype in ("int8", "uint4")
    for mode in ({}, MATMUL, {"hadamard_group_size": 64} | SVD)
]
RELEASES = {
    "0.1.0": INTEGERS,
    "0.1.3": INTEGERS + FLOATS + DYNAMIC,
    "0.1.4": INTEGERS + FLOATS + DYNAMIC,
    "0.1.8": [*INTEGERS, *FLOATS, {"weights_dtype": "int11"}],
    "0.1.9": INTEGERS + FLOATS + ROTATED,
    "0.2.1": INTEGERS + FLOATS + ROTATED,
    "0.2.2": INTEGERS + FLOATS + ROTATED,
    "0.2.5": [*INTEGERS, {"weights_dtype": "uint4", "use_codebook": True}, {"group_size": -2} | MATMUL],
}


def installed(version):
    folder = cache_dir() / "sdnq" / version
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = tempfile.mkdtemp(dir=folder.parent)
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", draft, f"sdnq=={version}"]
        if subprocess.run(command).returncode:
            shutil.rmtree(draft)
            pytest.skip(f"pip could not fetch sdnq {version}")
        os.rename(draft, folder)
    return folder


@pytest.mark.parametrize("version", RELEASES)
def test_release(tmp_path, version):
    pytest.importorskip("diffusers")
    cases = RELEASES[version]
    env = os.environ | NO_COMPILE | {"PYTHONPATH": str(installed(version))}
    command = [sys.executable, sdnq_files.__file__, str(tmp_path)]
    subprocess.run(command, input=json.dumps(cases), text=True, env=env, cwd=tmp_path, check=True)
    for number, case in enumerate(cases):
        folder = tmp_path / str(number)
        print(case)
        assert open_checkpoint(folder).settings["sdnq_version"] == version
        assert check_case(folder) <= {"up.weight", "up_square.weight"}
        if case.get("use_hadamard"):  # also against the truth, as a wrong rotation is what sdnq 0.3.0 gets here
            original = read_case(folder)[1]["original/linear.weight"]
            assert error(open_checkpoint(folder).read_dense("linear.weight"), original) < 0.1
        if version == "0.1.0":  # earlier writers are not on PyPI; theirs are such files without a version
            edit_json(folder / "quantization_config.json", sdnq_version=...)
            check_case(folder)
