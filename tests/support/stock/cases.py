"""How to exercise each stock node. An input that is not named keeps its default."""

from collections.abc import Callable
from dataclasses import dataclass, field

from . import inputs
from .families import load, noise, prompt

NOT_EXERCISED = {
    "TripoSplatSamplingPreview": "it only adds previews, from a splat decoder that has no small form",
}


@dataclass(eq=False)
class Case:
    node: str
    family: str = "wan"
    given: dict | Callable[[], dict] = field(default_factory=dict)
    sampling: dict = field(default_factory=dict)  # for `predictions`
    variant: str = ""
    socket: str = "model"  # where the MODEL under test goes in
    merges: bool = False  # it changes weights, which then leave the int8 grid
    inert: bool = False  # it changes how the result is computed, and not the result
    noise: float = 0.0  # what any change of rounding makes of its result
    gain: float = 1.0  # by how much it amplifies an error of the model
    refused: tuple[str, ...] = ()  # patterns for `ours-order`, where the two nodes cannot work together
    idle: tuple[str, ...] = ()  # where ours has nothing to do

    def __str__(self):
        return "_".join(filter(None, (self.node.replace(" ", ""), self.variant)))

    def apply(self, model, node):
        declared = node.INPUT_TYPES()["required"]
        given = {name: _default(*entry) for name, entry in declared.items()}
        given |= (self.given() if callable(self.given) else self.given) | {self.socket: model}
        return getattr(node(), node.FUNCTION)(**given)[0]


def _default(kind, options=None):
    options = options or {}
    choices = kind if isinstance(kind, list) else options.get("options", ())
    return options.get("default", next(iter(choices), None))


def _merge(node, family="wan", socket="model1", variant="", **given):
    other = "model2" if socket == "model1" else "model1"
    make = lambda: given | {other: load(family, inputs.CPU, seed=1)}  # noqa: E731
    return Case(
        node,
        family,
        make,
        variant=variant,
        socket=socket,
        merges=True,
        idle=("*-after", "offload*") if socket == "model2" else (),
    )


def _reference_audio():
    audio = {"waveform": noise(1, 1, 64), "sample_rate": 44100}
    return dict(positive=[], negative=[], reference_audio=audio, audio_vae=inputs.audio_vae())


def _infinite_talk():
    return dict(
        mode={"mode": "single_speaker"},
        model_patch=inputs.multitalk(),
        positive=[],
        negative=[],
        vae=inputs.video_vae(),
        width=32,
        height=32,
        length=9,
        start_image=inputs.frames(1, 32),
        audio_encoder_output_1={"encoded_audio_all_layers": list(noise(13, 1, 24, 768))},
    )


LORA = dict(lora_name="lora.safetensors")
ALWAYS = dict(start_percent=0.0, end_percent=1.0)
UNGUIDED = dict(cfg=1.0)  # the host cannot batch two conditionings with these
SCALED = dict(q=1.5, k=0.7, v=1.5, out=2.0)

# fmt: off
CASES = [
    # Adapters and other changes of weights
    Case("LoraLoader", given=LORA),
    Case("LoraLoaderModelOnly", "wan", LORA | dict(strength_model=-0.7)),
    Case("LoraLoaderBypass", given=LORA),
    Case("LoraLoaderBypassModelOnly", given=LORA),
    Case("LoraModelLoader", "flux", lambda: dict(lora=inputs.lora("flux"))),
    Case("LoraModelLoader", "unet", lambda: dict(lora=inputs.lora("unet"), bypass=True), variant="bypass"),
    Case("UNetSelfAttentionMultiply", "unet", SCALED, merges=True),
    Case("UNetCrossAttentionMultiply", "unet", SCALED, merges=True),
    Case("UNetTemporalAttentionMultiply", "unet", dict(self_structural=2.0, cross_structural=0.5), merges=True),

    # Merges. Those for one model differ only in their inputs' names, and the first input is the ratio of all else.
    _merge("ModelMergeSimple", ratio=0.6),
    _merge("ModelMergeSimple", socket="model2", variant="second", ratio=0.4),
    _merge("ModelMergeSubtract", multiplier=0.7),
    _merge("ModelMergeAdd"),
    _merge("ModelMergeBlocks", "unet", input=0.6, middle=0.0, out=1.0),
    *(_merge(f"ModelMerge{name}", **{"time_embed.": 0.5}) for name in ("SD1", "SD2", "SDXL")),
    *(_merge(f"ModelMerge{name}", **{"pos_embed.": 0.5}) for name in ("SD3_2B", "SD35_Large")),
    *(_merge(f"ModelMerge{name}", **{"pos_embedder.": 0.5})
      for name in ("Cosmos7B", "Cosmos14B", "CosmosPredict2_2B", "CosmosPredict2_14B")),
    _merge("ModelMergeAuraflow", **{"init_x_linear.": 0.5}),
    _merge("ModelMergeFlux1", "flux", **{"double_blocks.1.": 0.0, "single_blocks.0.": 0.5}),
    _merge("ModelMergeKrea2", **{"blocks.1.": 0.0}),
    _merge("ModelMergeLTXV", **{"patchify_proj.": 0.5}),
    _merge("ModelMergeMochiPreview", **{"pos_frequencies.": 0.5}),
    _merge("ModelMergeQwenImage", "qwen", **{"transformer_blocks.1.": 0.0, "img_in.": 0.5}),
    _merge("ModelMergeWAN2_1", **{"blocks.1.": 0.0, "head.": 0.5}),

    # Noise schedules and what the model predicts
    Case("ModelSamplingDiscrete", "unet", dict(sampling="v_prediction")),
    Case("ModelSamplingContinuousEDM", "unet", dict(sampling="edm_playground_v2.5")),
    Case("ModelSamplingContinuousV", "unet"),
    Case("ModelSamplingStableCascade", "unet"),
    Case("ModelSamplingSD3"),
    Case("ModelSamplingAuraFlow"),
    Case("ModelSamplingFlux", "flux", dict(max_shift=2.0)),
    Case("ModelSamplingLTXV", "ltxav", dict(max_shift=0.5)),
    Case("MiniMaxH3SigmaShift", "h3", dict(shift_video=3.0, shift_audio=6.0)),
    Case("ModelNoiseScale", given=dict(noise_scale=2.0)),

    # Guidance from the usual two passes
    Case("APG", given=dict(eta=0.0, norm_threshold=1.0, momentum=0.5)),
    Case("CFGNorm", given=dict(strength=0.8)),
    Case("CFGOverride", given=dict(cfg=5.0)),
    Case("CFGZeroStar"),
    Case("DifferentialDiffusion", sampling=dict(noise_mask=noise(1, 1, 3, 4, 4).sigmoid())),
    Case("Epsilon Scaling", given=dict(scaling_factor=1.3)),
    Case("FreSca", given=dict(scale_low=3.0)),
    Case("LatentApplyOperationCFG", given=dict(operation=lambda latent: -latent)),
    Case("Mahiro"),
    Case("RenormCFG", "flux", dict(renorm_cfg=0.7)),
    Case("RescaleCFG", given=dict(multiplier=1.0)),
    Case("TCFG"),
    Case("TemporalScoreRescaling", "unet", dict(tsr_k=0.1, tsr_sigma=10.0)),
    Case("VideoLinearCFGGuidance", "unet", sampling=dict(batch=2)),
    Case("VideoTriangleCFGGuidance", "unet", sampling=dict(batch=2)),

    # Further passes
    Case("PerpNeg", given=lambda: dict(empty_conditioning=prompt("wan", 3))),
    Case("PerturbedAttentionGuidance", "unet"),
    Case("SelfAttentionGuidance", "unet", gain=2.5),  # it masks by a threshold
    Case("SkipLayerGuidanceDiT", "flux", ALWAYS | dict(double_layers="0", single_layers="1")),
    Case("SkipLayerGuidanceDiTSimple", given=dict(double_layers="1")),
    Case("SkipLayerGuidanceSD3", "sd3", ALWAYS | dict(layers="1")),
    Case("LTXVModalityGuidance", "ltxav", dict(modality_scale=20.0)),
    Case("LTXVSpatioTemporalGuidance", "ltxav", dict(blocks="1", scale=20.0)),
    Case("LTXVReferenceAudio", "ltxav", _reference_audio,
         dict(conditioning={"ref_audio": {"tokens": noise(1, 4, 128)}})),
    Case("HiDreamO1PatchSeamSmoothing", "pixels", ALWAYS),
    Case("ContextWindowsManual", given=dict(context_length=2, context_overlap=1, dim=2)),
    Case("WanContextWindowsManual", given=dict(context_length=5, context_overlap=4)),
    Case("LTXVContextWindows", "ltxav", dict(context_length=9, context_overlap=8)),

    # Patches inside blocks
    Case("FluxKVCache", "flux2_edit"),
    Case("NAGuidance", "flux"),
    Case("HyperTile", "unet", dict(tile_size=32)),
    Case("TomePatchModel", "unet", dict(ratio=0.5), idle=("step_cache-*",)),
    Case("HypernetworkLoader", "unet", dict(hypernetwork_name="hypernetwork.pt")),
    Case("AnimaLLLiteApply", "anima", lambda: dict(model_patch=inputs.anima_lllite(), image=inputs.frames(1, 64))),
    Case("WanInfiniteTalkToVideo", "wan_i2v", _infinite_talk, UNGUIDED),

    # Patches between blocks
    Case("FreeU", "unet", dict(b2=2.0)),
    Case("FreeU_V2", "unet", dict(b2=2.0)),
    Case("PatchModelAddDownscale", "unet", dict(block_number=1)),
    Case("QwenImageDiffsynthControlnet", "qwen",
         lambda: dict(model_patch=inputs.qwen_control(), vae=inputs.video_vae(), image=inputs.frames(1, 64))),
    Case("ZImageFunControlnet", "zimage",
         lambda: dict(model_patch=inputs.zimage_control(), vae=inputs.image_vae(16), image=inputs.frames(1, 64))),
    Case("WanUni3CControlnetApply",
         given=lambda: dict(model_patch=inputs.uni3c(), vae=inputs.video_vae(), render_video=inputs.frames(9, 32))),
    Case("USOStyleReference", "flux",
         lambda: dict(model_patch=inputs.uso_projector(), clip_vision_output=inputs.vision_output()), UNGUIDED),
    Case("SUPIRApply", "unet",
         lambda: dict(model_patch=inputs.supir_control(), vae=inputs.image_vae(4), image=inputs.frames(1, 64))),

    # Options that a model reads
    Case("ARVideoI2V", "wan_causal",
         lambda: dict(vae=inputs.video_vae(), start_image=inputs.frames(1, 32), width=32, height=32, length=9),
         UNGUIDED, idle=("step_cache-*",)),
    Case("ChromaRadianceOptions", "radiance", dict(force_sequential_txt_ids=True, nerf_tile_size=8)),
    Case("ScaleROPE", "flux", dict(scale_x=5.0, shift_y=3.0)),
    Case("WanAnimate2Cache", "wan_animate2", dict(dtype="int4"), idle=("compile-*", "step_cache-*")),

    # How the model runs
    Case("EasyCache", given=ALWAYS | dict(reuse_threshold=3.0), sampling=dict(steps=6), refused=("step_cache-*",)),
    Case("LazyCache", given=ALWAYS | dict(reuse_threshold=3.0), sampling=dict(steps=6), refused=("step_cache-*",)),
    Case("ModelComputeDtype", given=dict(dtype="bf16"), noise=0.02),
    Case("ModelAttentionBackend", inert=True),
    Case("TorchCompileModel", given=dict(backend="eager"), inert=True, refused=("step_cache-*",),
         idle=("compile-after",)),
    Case("MultiGPU_WorkUnits", inert=True, refused=("quantize*-before", "offload_dynamic-before")),
    Case("SelectModelDevice", given=dict(device="gpu:1"), inert=True),
    Case("wanBlockSwap", inert=True),
]
# fmt: on
