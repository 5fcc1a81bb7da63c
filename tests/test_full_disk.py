"""Whatever we write, on a file system that is really full."""

import pytest

from support.caps import run_on_small_disk

COMPILING = """
from comfyui_quench import compile_blocks
from support import error, networks

eager, x = networks.Network().requires_grad_(False), torch.randn(2, 9, 16)

def notes(**options):
    model = compile_blocks(eager, **options)
    assert error(model(x), eager(x)) < 1e-5
    return " ".join(model.stages[0].forward.quench_runner.compiler.history.notes)
"""


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 20480])
def test_a_package_that_has_no_room_is_a_note(room, tmp_path):
    code = f"fill(but={room}); print(notes(save_packages=True)); assert not files(), files()"
    done = run_on_small_disk(COMPILING + code, tmp_path / "disk", QUENCH_CACHE_DIR=tmp_path / "disk")
    assert "its package could not be saved (No space left on device). Make room in" in done.stdout


@pytest.mark.parametrize("save_packages", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_block_runs_eagerly_if_torchs_cache_has_no_room(save_packages, tmp_path):
    code = f"fill(); print(notes(save_packages={save_packages}))"
    folders = dict(TORCHINDUCTOR_CACHE_DIR=tmp_path / "disk", QUENCH_CACHE_DIR=tmp_path / "ours")
    done = run_on_small_disk(COMPILING + code, tmp_path / "disk", **folders)
    assert "runs eagerly" in done.stdout and "No space left on device. Make room for torch's cache" in done.stdout


@pytest.mark.parametrize("temporary_files_too", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_kernel_cache(temporary_files_too, tmp_path):
    code = """
import tempfile
from comfyui_quench import quantize
from support import error
tempfile.gettempdir()
fill()
layer, x = torch.nn.Linear(256, 256), torch.randn(64, 256)
assert error(quantize(layer, "int8")(x), layer(x)) < 0.02
assert not files(), files()
"""
    folders = dict(QUENCH_CACHE_DIR=tmp_path / "disk") | ({"TMPDIR": tmp_path / "disk"} if temporary_files_too else {})
    said = run_on_small_disk(code, tmp_path / "disk", **folders).stderr
    assert "Install gcc" not in said and ("Make room in" in said) == temporary_files_too


def test_a_file_that_has_no_room_is_an_error_and_leaves_nothing(tmp_path):
    code = f"""
import pytest
from safetensors.torch import save_file
from comfyui_quench import QuenchError, gather
from comfyui_quench.cli.job.media import Media
from comfyui_quench.cli.main import main
from comfyui_quench.quant.checkpoint import save_checkpoint

layer = torch.nn.Linear(256, 256)
with gather(layer) as calibration:
    layer(torch.randn(9, 256))
save_file({{f"blocks.{{n}}.ffn.weight": torch.randn(256, 256) for n in range(2)}}, "{tmp_path}/float.safetensors")
(disk / "old.png").write_text("mine")
for room in (0, 8192):
    fill(but=room)
    for write in (
        lambda: calibration.save(disk / "calibration.safetensors"),
        lambda: save_checkpoint(disk / "model.safetensors", layer.state_dict()),
        lambda: Media(str(disk), disk, None).write("job", ".png", bytes(100_000)),
    ):
        with pytest.raises(QuenchError, match="the disk is full|No space left on device"):
            write()
    assert main(["convert", "{tmp_path}/float.safetensors", str(disk / "int8.safetensors")]) == 1
    assert files() == ["old.png"] and (disk / "old.png").read_text() == "mine", files()
"""
    said = run_on_small_disk(code, tmp_path / "disk").stderr
    assert "the disk is full" in said and "Traceback" not in said
