"""The workflow of one job, in ComfyUI's API format."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict

from .config import ALGORITHMS, CALIBRATED, PARALLEL, Config
from .models import H3, LTX2, Preset
from .parts import Loaded, Parts
from .request import Request

Link = list[str | int]  # a node's ID and the number of its output

SAVE, REPORT, REPORT_JSON = "save", "report", "report_json"
PREFIX = "quench-run"
LOW_NOISE = "_low_noise"  # ends the keys of the second model's nodes

_CALIBRATION_STEPS = 8
_COMPILING = (
    *("disable_torch_compile", "torch_compile_mode", "enable_fullgraph"),
    *("fuse_qkv", "enable_cuda_graph", "enable_layerwise_nvtx_marker"),
)
_STOCK_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


class WorkflowNode(TypedDict):
    class_type: str
    inputs: dict[str, object]
    _meta: dict[str, str]


Workflow = dict[str, WorkflowNode]


class _SamplerInputs(TypedDict):
    positive: Link
    negative: Link
    cfg: float
    sampler_name: str
    scheduler: str
    steps: int


class _Texts(TypedDict):
    positive: Link
    negative: Link


class Graph(Workflow):
    suffix = ""  # of the keys, while a second model's nodes are added

    def add(self, key: str, title: str, kind: str, /, **inputs: object) -> Link:
        key += self.suffix
        self[key] = {"class_type": kind, "inputs": inputs, "_meta": {"title": title}}
        return [key, 0]

    def checkpoint(self, loaded: Loaded, output: int) -> Link:
        self.add("checkpoint", "Loading the checkpoint", "CheckpointLoaderSimple", ckpt_name=loaded.names[0])
        return ["checkpoint", output]


def build(
    config: Config, request: Request, parts: Parts, saved: str | None, name: str, note: Callable[[str], None]
) -> Workflow:
    """`saved` is the server's name for saved conditioning, and `name` is how its output file begins."""
    graph, family = Graph(), parts.family
    prefix = f"{PREFIX}/{name}"
    clip = _clip(graph, parts.encoders, parts) if parts.encoders else None
    if saved:
        positive = graph.add("text", "Loading the conditioning", "QuenchLoadConditioning", conditioning_name=saved)
        negative: Link = ["text", 1]
    else:
        positive = graph.add("text", "Encoding the prompt", "CLIPTextEncode", clip=clip, text=request.prompt)
        negative = _negative(graph, clip, positive, request, family)
    if config.skips("transformer"):
        texts = {"positive": positive, "negative": negative}
        graph.add(SAVE, "Saving the conditioning", "QuenchSaveConditioning", **texts, filename_prefix=prefix)
        return dict(graph)
    _note_unused(config, request, parts, note)
    cfg = request.guidance_scale if family.guidance == "cfg" else 1.0
    sampling: _SamplerInputs = {
        **_guided(graph, positive, negative, request, family),
        "cfg": cfg,
        "sampler_name": config.sampler_name or family.sampler,
        "scheduler": config.scheduler or family.scheduler,
        "steps": request.num_inference_steps,
    }
    audio_vae = _audio_vae(graph, parts.audio_vae) if parts.audio_vae else None
    latent = _latent(graph, request, family, audio_vae)
    prompts: dict[str, object] = {"conditioning": sampling["positive"], "negative": sampling["negative"]}
    trial: dict[str, object] = (
        {"clip": clip, "prompts": config.calibration_prompt} if config.calibration_prompt else prompts
    )
    trial |= {"latent": latent, "steps": min(request.num_inference_steps, _CALIBRATION_STEPS), "cfg": cfg}
    warmup: dict[str, object] = {
        "sizes": f"{request.width}x{request.height}",
        "frames": str(request.num_frames),
        "cfg": cfg,
    }
    warmup |= {"latent": latent} if audio_vae else {}
    if saved or family.name == LTX2:  # else blank, so that a new prompt does not repeat it
        warmup["conditioning"] = positive if saved else negative
    models = {}
    for graph.suffix, own in (("", parts), (LOW_NOISE, parts.low_noise)):
        if own is not None:
            model = _speed(graph, config, _model(graph, config, own, trial))
            if config.optimize:
                asked = {"goal": config.optimize, "max_error": config.max_error, "remeasure": config.remeasure}
                given = {"model": model, "conditioning": sampling["positive"], "latent": latent}
                model = graph.add("optimize", "Measuring", "QuenchOptimize", **given, **asked)
            elif config.warmup_steps:
                model = graph.add(
                    "warmup", "Warming up", "QuenchWarmup", model=model, steps=config.warmup_steps, **warmup
                )
            models[graph.suffix] = model
    graph.suffix = ""
    samples = _sample(graph, list(models.values()), latent, request.seed, sampling)
    result = _output(graph, samples, parts, request, prefix, audio_vae)
    for suffix, model in models.items():
        graph.add(REPORT + suffix, "Reporting", "QuenchReport", model=model, after=result)
    graph.add(REPORT_JSON, "Reporting", "PreviewAny", source=[REPORT, 0])
    return dict(graph)


def _sample(graph: Graph, models: list[Link], latent: Link, seed: int, sampling: _SamplerInputs) -> Link:
    if len(models) == 1:
        settings = {"model": models[0], "latent_image": latent, "seed": seed, "denoise": 1.0}
        return graph.add("sampler", "Sampling", "KSampler", **settings, **sampling)
    half = -(-sampling["steps"] // 2)  # at ComfyUI's shift, about where Wan 2.2 was trained to change over
    for first, model in zip((True, False), models, strict=True):
        latent = graph.add(
            *("sampler" if first else f"sampler{LOW_NOISE}", f"Sampling at {'high' if first else 'low'} noise"),
            "KSamplerAdvanced",
            **{"model": model, "latent_image": latent, "noise_seed": seed, **sampling},
            **dict.fromkeys(("add_noise", "return_with_leftover_noise"), "enable" if first else "disable"),
            start_at_step=0 if first else half,
            end_at_step=half if first else sampling["steps"],
        )
    return latent


def _latent(graph: Graph, request: Request, family: Preset, audio_vae: Link | None) -> Link:
    shape = {"width": request.width, "height": request.height}
    shape |= {"length": request.num_frames} if family.frame_step else {}
    latent = graph.add(
        "latent", "Preparing", family.latent, **shape, **({} if family.name == H3 else {"batch_size": 1})
    )
    if family.name != LTX2:
        return latent
    length = {"frames_number": request.num_frames, "frame_rate": request.fps, "batch_size": 1}
    audio = graph.add("audio_latent", "Preparing", "LTXVEmptyLatentAudio", **length, audio_vae=audio_vae)
    return graph.add("both_latents", "Preparing", "LTXVConcatAVLatent", video_latent=latent, audio_latent=audio)


def _audio_vae(graph: Graph, loaded: Loaded) -> Link:
    if loaded.checkpoint:
        return graph.add("audio_vae", "Loading the audio VAE", "LTXVAudioVAELoader", ckpt_name=loaded.names[0])
    return _vae(graph, "audio_vae", "Loading the audio VAE", loaded)


def _vae(graph: Graph, key: str, title: str, loaded: Loaded) -> Link:
    return graph.add(key, title, "VAELoader" if loaded.stock else "QuenchLoadVAE", vae_name=loaded.names[0])


def _note_unused(config: Config, request: Request, parts: Parts, note: Callable[[str], None]) -> None:
    family = parts.family
    if config.takes_calibration and not parts.quant_algo and (config.calibration_name or config.calibration_prompt):
        note(f"Unused, as {config.model_path} holds {config.quant_algo} already: the calibration.")
    if config.audio_vae_path and not family.audio_vae:
        note(f"Unused, as {family.name} makes no sound: audio_vae_path.")
    if config.low_noise_model_path and not parts.low_noise:
        note(f"Unused, as {family.name} has one model: low_noise_model_path.")
    if _runs_on_the_hosts_matmul(parts) and _sets_dtype(config, parts):
        note("Unused, as torch_dtype is set: ComfyUI's quantized matmul, unless the server has dynamic VRAM.")
    if family.guidance != "cfg" and request.negative_prompt:
        note(f"Unused, as {family.name} runs no negative pass: the negative prompt.")
    if family.guidance == "none" and ("guidance_scale" in request.given or "default_guidance_scale" in config.given):
        note(f"Unused, as {family.name} takes no guidance: the guidance scale.")


def _runs_on_the_hosts_matmul(parts: Parts) -> bool:
    return parts.model.stock and parts.packed and not parts.quant_algo


def _sets_dtype(config: Config, parts: Parts) -> bool:
    """After a stock loader. ModelComputeDtype makes the host decode its quantized weights, so it must be asked for."""
    return config.torch_dtype != "auto" and ("torch_dtype" in config.given or not _runs_on_the_hosts_matmul(parts))


def _clip(graph: Graph, loaded: Loaded, parts: Parts) -> Link:
    family = parts.family
    if loaded.checkpoint:
        return graph.checkpoint(loaded, 1)
    if family.name == LTX2 and parts.model.checkpoint and len(loaded.names) == 1:
        files = {"text_encoder": loaded.names[0], "ckpt_name": parts.model.names[0]}
        return graph.add("clip", "Loading the text encoder", "LTXAVTextEncoderLoader", **files, device="default")
    if loaded.stock and len(loaded.names) == 2:
        kind, fields = "DualCLIPLoader", ("clip_name1", "clip_name2")
    else:
        kind, fields = "CLIPLoader" if loaded.stock else "QuenchLoadCLIP", ("clip_name", "clip_name2")
    names = dict(zip(fields, loaded.names, strict=False))
    pair_of_sdxl = family.clip_type == "sdxl" and not loaded.stock  # only the stock loader for two has that name
    clip_type = "stable_diffusion" if pair_of_sdxl else family.clip_type
    return graph.add("clip", "Loading the text encoder", kind, **names, type=clip_type)


def _negative(graph: Graph, clip: Link | None, positive: Link, request: Request, family: Preset) -> Link:
    if family.guidance != "cfg":
        return graph.add("negative", "Encoding the prompt", "ConditioningZeroOut", conditioning=positive)
    return graph.add("negative", "Encoding the negative", "CLIPTextEncode", clip=clip, text=request.negative_prompt)


def _guided(graph: Graph, positive: Link, negative: Link, request: Request, family: Preset) -> _Texts:
    texts: _Texts = {"positive": positive, "negative": negative}
    if family.name == LTX2:
        graph.add("rate", "Preparing", "LTXVConditioning", **texts, frame_rate=request.fps)
        return {"positive": ["rate", 0], "negative": ["rate", 1]}
    if family.guidance == "embedded":
        scale = {"guidance": request.guidance_scale}
        texts["positive"] = graph.add("guidance", "Preparing", "FluxGuidance", conditioning=positive, **scale)
    return texts


def _model(graph: Graph, config: Config, parts: Parts, trial: dict[str, object]) -> Link:
    """Quench's loader quantizes as it reads, unless the float model must first sample `trial` for a calibration."""
    loaded, algorithm, title = parts.model, parts.quant_algo, "Loading the model"
    settings: dict[str, object] = {}
    if algorithm:
        settings = {"algorithm": algorithm} if algorithm in ALGORITHMS else {"weights_dtype": algorithm}
    takes = algorithm and config.takes_calibration
    if takes and config.calibration_name:
        name = {"calibration_name": config.calibration_name}
        settings["calibration"] = graph.add("calibration", "Loading the calibration", "QuenchLoadCalibration", **name)
    calibrates = takes and not config.calibration_name and (algorithm in CALIBRATED or config.calibration_prompt)
    if not loaded.stock:
        early = {} if calibrates else settings
        dtype = {"dtype": config.torch_dtype}
        model = graph.add("model", title, "QuenchLoadModel", model_name=loaded.names[0], **dtype, **early)
        if not calibrates:
            return model
    elif loaded.checkpoint:
        model = graph.checkpoint(loaded, 0)
    else:
        model = graph.add("model", title, "UNETLoader", unet_name=loaded.names[0], weight_dtype="default")
    if loaded.stock and _sets_dtype(config, parts):
        model = graph.add(
            "dtype", "Preparing", "ModelComputeDtype", model=model, dtype=_STOCK_DTYPES[config.torch_dtype]
        )
    if calibrates:
        settings["calibration"] = graph.add("calibration", "Calibrating", "QuenchCalibrate", model=model, **trial)
    return graph.add("quantize", "Quantizing", "QuenchQuantize", model=model, **settings) if settings else model


def _speed(graph: Graph, config: Config, model: Link) -> Link:
    """With `optimize`, what the config does not name is left to that node."""

    def named(*fields: str) -> bool:
        return not config.optimize or not config.given.isdisjoint(fields)

    compiles = not config.disable_torch_compile
    extras = {
        "cuda_graphs": config.enable_cuda_graph and not compiles,
        "fuse_qkv": config.fuse_qkv,
        "nvtx": config.enable_layerwise_nvtx_marker,
    }
    backend = "sdpa" if config.attn_backend == "VANILLA" else config.attn_backend
    if named("attn_backend"):
        model = graph.add("attention", "Choosing attention", "QuenchAttention", model=model, backend=backend)
    if named(*_COMPILING) and (compiles or any(extras.values()) or config.optimize):
        compiler = {"backend": "inductor", "mode": config.torch_compile_mode, "fullgraph": config.enable_fullgraph}
        settings = (compiler if compiles else {"backend": "none"}) | extras
        model = graph.add("compile", "Preparing to compile", "QuenchCompile", model=model, **settings)
    if config.enable_teacache:
        cache = {"method": "auto", "threshold": config.teacache_thresh, "use_ret_steps": config.teacache_use_ret_steps}
        model = graph.add("step_cache", "Preparing the step cache", "QuenchStepCache", model=model, **cache)
    if config.enable_async_cpu_offload:
        model = graph.add("offload", "Preparing to offload", "QuenchOffload", model=model)
    sizes = {name: getattr(config, f"dit_{name}") for name in PARALLEL}
    if max(sizes.values()) > 1:
        model = graph.add("parallel", "Starting the workers", "QuenchParallel", model=model, **sizes)
    return model


def _output(graph: Graph, samples: Link, parts: Parts, request: Request, prefix: str, audio_vae: Link | None) -> Link:
    """Returns what is saved."""
    if parts.vae is None:
        graph.add(SAVE, "Saving the latent", "SaveLatent", samples=samples, filename_prefix=prefix)
        return samples
    vae = graph.checkpoint(parts.vae, 2) if parts.vae.checkpoint else _vae(graph, "vae", "Loading the VAE", parts.vae)
    images = graph.add("decode", "Decoding", "VAEDecode", samples=samples, vae=vae)
    if not parts.family.frame_step:
        graph.add(SAVE, "Saving the picture", "SaveImage", images=images, filename_prefix=prefix)
        return images
    sound = {}
    if audio_vae is not None:
        kind, field = ("LTXVAudioVAEDecode", "audio_vae") if parts.family.name == LTX2 else ("VAEDecodeAudio", "vae")
        sound["audio"] = graph.add("decode_audio", "Decoding the sound", kind, samples=samples, **{field: audio_vae})
    video = graph.add("video", "Encoding the video", "CreateVideo", images=images, fps=request.fps, **sound)
    container = {"format": "mp4", "format.codec": "h264"}
    graph.add(SAVE, "Encoding the video", "SaveVideo", video=video, filename_prefix=prefix, **container)
    return images
