"""What the pack adds to ComfyUI's start-up: the time of the host's own `load_custom_node`, after its built-in nodes.

The first start also compiles the pack's Python files. It needs ComfyUI (COMFYUI_PATH, or ~/comfy/ComfyUI).
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import host_folder

BOUND = 0.3
ROOT = Path(__file__).resolve().parents[1]

START = """
import asyncio, sys, time
host, base, pack = sys.argv[1:]
sys.path.insert(0, host)
import comfy.cli_args
comfy.cli_args.args.cpu, comfy.cli_args.args.base_directory = True, base
import utils.install_util, nodes, server  # in this order, as `nodes` puts another `utils` on the path

async def main():
    server.PromptServer(asyncio.get_running_loop())
    await nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False)
    wall, cpu = time.perf_counter(), time.process_time()
    assert await nodes.load_custom_node(pack)
    print(time.perf_counter() - wall, time.process_time() - cpu)

asyncio.run(main())
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="starts after the first")
    parser.add_argument("--models", type=int, default=200, help="files in each model folder, which the loaders list")
    args = parser.parse_args()
    host = host_folder()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as base:
        pack = Path(base, "custom_nodes", "quench")
        shutil.copytree(ROOT, pack, ignore=shutil.ignore_patterns(".*", "tests", "build", "__pycache__"))
        for name in ("diffusion_models", "text_encoders", "vae"):
            (folder := Path(base, "models", name)).mkdir(parents=True)
            for number in range(args.models):
                (folder / f"{number}.safetensors").touch()
        command, starts = [sys.executable, "-c", START, host, base, pack], []
        for _ in range(1 + args.repeats):
            done = subprocess.run(command, cwd=base, env=env, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            starts.append([float(seconds) for seconds in done.stdout.split()[-2:]])
    later = [statistics.median(column) for column in zip(*starts[1:], strict=True)]
    for name, (wall, cpu) in (("First start", starts[0]), (f"Later starts, median of {args.repeats}", later)):
        print(f"{name}: {wall:.3f} s ({cpu:.3f} s of CPU time), {'under' if wall < BOUND else 'OVER'} {BOUND} s")


if __name__ == "__main__":
    main()
