"""Models from Hugging Face, kept in its usual cache. Only `download` uses the network."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from ...errors import QuenchError

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL = (".json", ".model")  # configs, and the vocabulary that ComfyUI lacks for UMT5
_PARTS = ("transformer", "unet", "text_encoder", "vae")
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|non_ema|ema)\b")


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name)) and not name.endswith((".safetensors", ".sft", ".ckpt", ".gguf", ".pt", ".pth"))


def cached(repo: str, revision: str | None) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache
    except ImportError:
        return None
    with contextlib.suppress(ValueError):  # a name that no repository can have
        for name in ("model_index.json", "config.json"):
            if isinstance(found := try_to_load_from_cache(repo, name, revision=revision), str):
                return Path(found).parent if any(Path(found).parent.rglob("*.safetensors")) else None
    return None


def download(repo: str, revision: str | None, skipped: Collection[str]) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise QuenchError("--download needs huggingface_hub. Run: pip install huggingface_hub") from None
    try:
        files = wanted(huggingface_hub.list_repo_files(repo, revision=revision), skipped, repo)
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=files))
    except QuenchError:
        raise
    except Exception as error:  # the errors of its HTTP library change with its version
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise QuenchError(
            f"{repo} could not be downloaded: {cause}\nCheck model_path, revision and the connection. For a gated "
            "model, accept its terms on Hugging Face and run `hf auth login`."
        ) from None


def wanted(files: Sequence[str], skipped: Collection[str], repo: str) -> list[str]:
    """One set of safetensors for each part that is loaded. Repositories often hold the same weights several times."""
    paths = [PurePosixPath(name) for name in files]
    if not any(path.name in ("model_index.json", "config.json") and len(path.parts) == 1 for path in paths):
        raise QuenchError(f"{repo} is not in diffusers' layout. Download the file that you want, and name it instead.")
    weights = [path for path in paths if path.suffix == ".safetensors"]
    if not weights:
        raise QuenchError(f"{repo} has no safetensors files, and Quench reads no pickles. Choose another repository.")
    # The transformer comes even where it is skipped, as its header says what the model is.
    parts = "|".join(part for part in _PARTS if part in _PARTS[:2] or part not in skipped)
    inside = [path for path in weights if re.fullmatch(rf"({parts})(_\d)?", str(path.parent))]
    weights = inside or [path for path in weights if len(path.parts) == 1]
    variants = {path: "".join(_VARIANT.findall(path.name)) for path in paths}
    best = {path.parent: min((variants[w] for w in weights if w.parent == path.parent), key=len) for path in weights}
    chosen = weights + [path for path in paths if path.suffix in _SMALL]
    return [
        str(path)
        for path in chosen
        if ".safetensors" not in path.name or variants[path] == best.get(path.parent)
        if ".bin.index" not in path.name
    ]
