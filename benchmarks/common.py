"""What the scripts share: finding ComfyUI, resident memory, and a measurement in a new process."""

import json
import re
import subprocess
import sys
from pathlib import Path

from comfyui_quench.cli.host import find_host


def host_folder():
    return find_host(None) or sys.exit("This needs ComfyUI: set COMFYUI_PATH, or install it at ~/comfy/ComfyUI.")


def import_host(device, **flags):
    sys.path.insert(0, str(host_folder()))
    import comfy.cli_args

    vars(comfy.cli_args.args).update(cpu=device.type == "cpu", use_pytorch_cross_attention=True, **flags)


def resident(field):
    """In bytes, on Linux: VmRSS, RssAnon, or the peak VmHWM."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def in_a_new_process(title, script, *arguments):
    """The JSON on the last line that the script prints."""
    run = subprocess.run([sys.executable, script, *arguments], capture_output=True)
    if run.returncode:
        sys.exit(f"{title} failed with code {run.returncode}:\n{run.stderr.decode(errors='replace')}")
    return json.loads(run.stdout.splitlines()[-1])
