"""Build the library that stands in for libcuda, libcudart and cuBLAS."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
LIBRARY = "libcuda.so.1"
_CALLERS = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so", "libcaffe2_nvrtc.so")
_REPLACED = re.compile(r"(__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas)")


def cache():
    """For the library, and for what Triton and Inductor build on it."""
    return Path(tempfile.gettempdir()) / "quench-null-card" / f"torch-{importlib.metadata.version('torch')}"


def _package(name):
    """Found without importing it."""
    spec = importlib.util.find_spec(name)
    return spec and Path(next(iter(spec.submodule_search_locations)))


def cuda_home():
    return _package("torch").parent / "nvidia" / "cu13"


def includes():
    return [cuda_home() / "include", _package("triton") / "backends" / "nvidia" / "include"]


def missing():
    """Why there can be no null card here, or None."""
    if sys.platform != "linux":
        return "the null card needs Linux"
    if not (shutil.which("g++") and shutil.which("nm")):
        return "the null card needs g++"
    if not (_package("triton") and (cuda_home() / "include" / "cuda.h").is_file()):
        return "the null card needs a CUDA 13 build of torch, with Triton"
    return None


@functools.cache
def library():
    """Its path. Processes that build it at once do not disturb each other."""
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h"), Path(__file__)])
    folder = cache() / hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            scratch = Path(name)
            _compile(scratch)
            _lay_out_toolkit(folder)
            (scratch / LIBRARY).replace(folder / LIBRARY)
    return folder / LIBRARY


def _lay_out_toolkit(folder):
    """What AOTInductor looks for under CUDA_HOME."""
    links = {f"include/{path.name}": path for headers in reversed(includes()) for path in headers.iterdir()}
    links.pop("include/nv", None)
    links |= dict.fromkeys(("libcuda.so", "lib64/libcuda.so", "lib64/libcudart.so"), folder / LIBRARY)
    (folder / "include" / "nv").mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / "nv_target.h", folder / "include" / "nv" / "target")
    for name, target in links.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(target)


def _compile(folder):
    def call(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def symbols(*arguments):
        return set(re.findall(r" [A-Z] (\w+)", call("nm", *arguments)))

    flags = ["-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", *(f"-I{path}" for path in includes())]
    call("g++", *flags, "-c", *HERE.glob("*.cpp"))
    objects = list(folder.glob("*.o"))
    wanted = symbols("-D", "--undefined-only", *(_package("torch") / "lib" / name for name in _CALLERS))
    wanted |= set(re.findall(r"CUresult +(\w+) *\(", call("g++", "-E", cuda_home() / "include" / "cuda.h")))
    rest = {name for name in wanted if _REPLACED.match(name)}
    defined = symbols("--defined-only", *objects)
    rest -= defined | {f"{name}_v2" for name in defined}  # cuGetProcAddress would prefer it to the working one
    (folder / "rest.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in sorted(rest)))
    call("g++", "-fPIC", "-shared", f"-Wl,-soname,{LIBRARY}", *objects, "-xc", "rest.c", "-o", LIBRARY, "-ldl")
