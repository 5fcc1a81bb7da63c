"""The worker config. Its fields have the names and defaults of NVIDIA Dynamo's diffusion worker."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ...errors import QuenchError
from ...goals import GOALS
from .reading import flattened, read_config
from .values import Reader, choice, flag, nearest, number, place, several, text, word

_T = TypeVar("_T")
Source = str | os.PathLike[str] | Mapping[str, object]

TRANSPORT = (
    *("namespace", "component", "endpoint", "discovery_backend"),
    *("request_plane", "event_plane", "served_model_name"),
)
# The nodes' own lists, which cannot be imported without torch.
CALIBRATED = ("W4A16_AWQ", "W4A8_AWQ", "W8A8_SQ_PER_CHANNEL", "W4A4_SVD")
ALGORITHMS = ("FP8", "FP8_BLOCK_SCALES", "NVFP4", *CALIBRATED)
WEIGHT_TYPES = (
    *(f"int{bits}" for bits in range(8, 1, -1)),
    *(f"uint{bits}" for bits in range(8, 0, -1)),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("w4a8", "w6a8"),
)
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
ATTENTION = ("VANILLA", "TRTLLM", "auto", "quench", "sage", "flash", "kitchen")
PARALLEL = ("cfg_size", "ulysses_size", "ring_size", "tp_size", "fsdp_size", "dp_size")

_COMPONENTS = (
    *("transformer", "vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
    *("scheduler", "image_encoder", "image_processor"),
)
_DTYPES = choice(
    ("bfloat16", "float16", "float32", "auto"),
    {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"},
)

PIXELS, FRAMES = number(16, 16384, whole=True), number(1, 16384, whole=True)
FPS, SECONDS, GUIDANCE = number(1, 120), number(0.01, 3600), number(0, 100)
STEPS, _WORKERS = number(1, 10000, whole=True), number(1, 1024, whole=True)


def _field(default: _T, reader: Reader[_T]) -> _T:
    return dataclasses.field(default=default, metadata={"reader": reader})


@dataclass(frozen=True)
class Config:
    model_path: str = _field("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", place)
    revision: str | None = _field(None, place)
    torch_dtype: str = _field("bfloat16", _DTYPES)
    skip_components: tuple[str, ...] = _field((), several(choice(_COMPONENTS, {"unet": "transformer"}), commas=True))
    media_output_fs_url: str | None = _field(None, place)
    media_output_http_url: str | None = _field(None, place)

    default_height: int = _field(480, PIXELS)
    default_width: int = _field(832, PIXELS)
    max_height: int = _field(4096, PIXELS)
    max_width: int = _field(4096, PIXELS)
    default_num_frames: int = _field(81, FRAMES)
    default_fps: float = _field(24.0, FPS)
    default_seconds: float = _field(4.0, SECONDS)
    default_num_inference_steps: int = _field(50, STEPS)
    default_guidance_scale: float = _field(5.0, GUIDANCE)

    disable_torch_compile: bool = _field(False, flag)
    torch_compile_mode: str = _field("default", choice(COMPILE_MODES))
    enable_fullgraph: bool = _field(False, flag)
    fuse_qkv: bool = _field(True, flag)
    enable_cuda_graph: bool = _field(False, flag)
    enable_layerwise_nvtx_marker: bool = _field(False, flag)
    warmup_steps: int = _field(1, number(0, 100, whole=True))
    attn_backend: str = _field("VANILLA", choice(ATTENTION, {"sdpa": "VANILLA"}))
    quant_algo: str | None = _field(None, choice((*ALGORITHMS, *WEIGHT_TYPES)))
    quant_dynamic: bool = _field(True, flag)
    enable_teacache: bool = _field(False, flag)
    teacache_thresh: float = _field(0.2, number(0, 10))
    teacache_use_ret_steps: bool = _field(True, flag)
    enable_async_cpu_offload: bool = _field(False, flag)
    dit_cfg_size: int = _field(1, _WORKERS)
    dit_ulysses_size: int = _field(1, _WORKERS)
    dit_ring_size: int = _field(1, _WORKERS)
    dit_tp_size: int = _field(1, _WORKERS)
    dit_fsdp_size: int = _field(1, _WORKERS)
    dit_dp_size: int = _field(1, _WORKERS)

    # Dynamo has none of these.
    server_url: str | None = _field(None, place)
    model_family: str | None = _field(None, word)
    text_encoder_path: tuple[str, ...] = _field((), several(place))
    vae_path: str | None = _field(None, place)
    audio_vae_path: str | None = _field(None, place)
    low_noise_model_path: str | None = _field(None, place)
    conditioning_path: str | None = _field(None, place)
    calibration_name: str | None = _field(None, place)
    calibration_prompt: str | None = _field(None, text)
    sampler_name: str | None = _field(None, word)
    scheduler: str | None = _field(None, word)
    optimize: str | None = _field(None, choice(GOALS))
    max_error: float = _field(0.0, number(0, 1))
    remeasure: int = _field(0, number(0, 10**6, whole=True))
    max_num_frames: int = _field(1024, FRAMES)

    given: frozenset[str] = frozenset()  # the fields that the user wrote
    folder: Path = Path()  # where relative paths start

    @classmethod
    def load(cls, source: Source) -> Config:
        if isinstance(source, Mapping):
            return cls._parse(source, Path.cwd())
        path = Path(os.path.expanduser(source))
        written = read_config(path)
        try:
            return cls._parse(written, path.absolute().parent)
        except QuenchError as error:
            raise QuenchError(f"{path}: {error}") from None

    @classmethod
    def _parse(cls, written: Mapping[str, object], folder: Path) -> Config:
        readers = {field.name: field.metadata["reader"] for field in dataclasses.fields(cls) if field.metadata}
        fields = flattened(written.items())
        if unknown := [name for name in fields if name not in readers and name not in TRANSPORT]:
            faults = [f"unknown field {name!r:.80}.{nearest(name, [*readers, *TRANSPORT])}" for name in unknown[:20]]
            faults += [f"{len(unknown) - 20:,} more fields are unknown."] * (len(unknown) > 20)
            raise QuenchError(f"{'; '.join(faults)} docs/headless.md lists the fields.".replace("?;", "? Also:"))
        fields = {name: value for name, value in fields.items() if not _left_out(value)}
        values = {name: readers[name](name, value) for name, value in fields.items() if name in readers}
        config = cls(**values, given=frozenset(fields), folder=folder)
        config._check()
        return config

    def skips(self, component: str) -> bool:
        return component in self.skip_components

    @property
    def takes_calibration(self) -> bool:
        """The float algorithms follow a published rule, in which statistics have no part."""
        return self.quant_dynamic and self.quant_algo in (*CALIBRATED, *WEIGHT_TYPES)

    def unused(self) -> list[str]:
        """A sentence for each field that was given and has no effect, or for having none."""
        notes = [] if self.given else ["The config has no fields, so each has its default."]
        if transport := [name for name in TRANSPORT if name in self.given]:
            notes.append(f"Unused, as they only concern Dynamo's transport: {', '.join(transport)}.")
        quantizes = self.quant_dynamic and self.quant_algo is not None
        uncalibrated = f"{self.quant_algo} takes no calibration" if quantizes else "nothing is quantized on load"
        for idle, cause, names in (
            (self.disable_torch_compile, "disable_torch_compile is true", ("torch_compile_mode", "enable_fullgraph")),
            (not self.enable_teacache, "enable_teacache is false", ("teacache_thresh", "teacache_use_ret_steps")),
            (not self.takes_calibration, uncalibrated, ("calibration_name", "calibration_prompt")),
            (bool(self.optimize), "measuring warms the model up", ("warmup_steps",)),
            (not self.optimize, "optimize is not set", ("max_error", "remeasure")),
            (self.skips("vae"), "skip_components has vae", ("vae_path",)),
            (self.skips("text_encoder"), "skip_components has text_encoder", ("text_encoder_path",)),
        ):
            if idle and (changed := [name for name in names if getattr(self, name) != getattr(Config, name)]):
                notes.append(f"Unused, as {cause}: {', '.join(changed)}.")
        if self.enable_cuda_graph and not self.disable_torch_compile:
            notes.append(
                "Unused, as torch.compile takes priority: enable_cuda_graph. For CUDA graphs, set torch_compile_mode "
                "to reduce-overhead, or disable_torch_compile to true."
            )
        return notes

    def _check(self) -> None:
        if self.attn_backend == "TRTLLM":
            raise QuenchError(
                "attn_backend: TRTLLM's kernels run only inside TensorRT-LLM, not in ComfyUI. Use VANILLA for "
                "PyTorch's SDPA, or auto for the fastest kernel that the server has."
            )
        if self.skips("scheduler"):
            raise QuenchError("skip_components: sampling needs a scheduler, and ComfyUI's loads no file. Remove it.")
        for part in ("tokenizer", "tokenizer_2", "text_encoder_2"):
            if self.skips(part) and not self.skips("text_encoder"):
                raise QuenchError(f"skip_components: a prompt needs {part}. Remove it, or skip text_encoder too.")
        if self.skips("transformer") and self.skips("text_encoder"):
            raise QuenchError("skip_components: without transformer and text_encoder nothing runs. Remove one.")
        if len(self.text_encoder_path) > 2:
            raise QuenchError("text_encoder_path: a model has one or two text encoders. Name no more.")
        if self.calibration_name and self.calibration_prompt:
            raise QuenchError("calibration_name and calibration_prompt each give a calibration. Remove one.")
        if self.calibration_prompt and self.skips("text_encoder"):
            raise QuenchError("calibration_prompt needs the text encoder. Remove it, or do not skip text_encoder.")
        if self.media_output_http_url and "://" not in self.media_output_http_url:
            raise QuenchError("media_output_http_url: write a whole URL, such as https://example.com/media.")


def _left_out(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))
