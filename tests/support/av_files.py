"""Small files of the models that make sound, and of their VAEs, as the stock loaders read them."""

import json

import torch
from safetensors.torch import save_file

from . import zoo
from .models import random_weights

# isort: split
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.minimax.audio_vae import MiniMaxH3AudioVAE
from comfy.taesd.taehv import TAEHV

_LATENT = dict(double_z=True, mel_bins=64, z_channels=8, resolution=256, in_channels=2, out_ch=2, ch=128)
_SOUND = _LATENT | dict(ch_mult=[1, 1, 1], num_res_blocks=1, attn_resolutions=[], norm_type="pixel")
_SOUND |= dict(causality_axis="height", mid_block_add_attention=False)
_LTX2_CONFIG = {
    "transformer": zoo.FAMILIES["ltx23"].config,
    "audio_vae": {
        "model": {"params": {"ddconfig": _SOUND, "sampling_rate": 16000}},
        "preprocessing": {"stft": {"filter_length": 1024, "hop_length": 160}},
    },
    "vocoder": {"upsample_initial_channel": 64},
}
_LTX2_HEADER = {"config": json.dumps(_LTX2_CONFIG)}


def _filled(module, skip="(none)"):
    """Buffers that the constructor computes are kept, and those that are statistics become plain ones."""
    weights = random_weights(module, torch.float32)
    for name, buffer in module.named_buffers():
        plain = torch.ones_like(buffer) if "std" in name else torch.zeros_like(buffer)
        weights[name] = plain if "std" in name or "mean" in name else buffer
    return {name: value.half() for name, value in weights.items() if not name.startswith(skip)}


def _ltx2_audio():
    tensors = _filled(AudioVAE(_LTX2_HEADER))
    return {name.replace("autoencoder.", "audio_vae.", 1): value for name, value in tensors.items()}


def write_av_files(models):
    """The video VAEs are the host's tiny ones: the real ones have one size."""
    video = {name: _filled(TAEHV(latent_channels=channels)) for name, channels in (("h3", 24), ("ltx2", 128))}
    checkpoint = {f"model.diffusion_model.{name}": value for name, value in zoo.weights("ltx23").items()}
    checkpoint |= {f"vae.{name}": value for name, value in video["ltx2"].items()} | _ltx2_audio()
    files = {
        "diffusion_models/tiny_h3": zoo.weights("h3"),
        "diffusion_models/tiny_ltx2": zoo.weights("ltx23"),
        "checkpoints/tiny_ltx2_whole": checkpoint,
        "vae/tiny_h3_video": video["h3"],
        "vae/tiny_ltx2_video": video["ltx2"],
        "vae/tiny_h3_audio": _filled(MiniMaxH3AudioVAE(), skip="encoder."),
        "vae/tiny_ltx2_audio": _ltx2_audio(),
    }
    for name, tensors in files.items():
        (path := models / f"{name}.safetensors").parent.mkdir(parents=True, exist_ok=True)
        save_file(
            {key: value.clone() for key, value in tensors.items()}, path, _LTX2_HEADER if "ltx2" in name else None
        )


def tracks(path):
    """The number of frames, and the sound with its length in seconds."""
    import av

    with av.open(str(path)) as video:
        frames = sum(1 for _ in video.decode(video=0))
    with av.open(str(path)) as video:
        sound = torch.cat([torch.from_numpy(frame.to_ndarray()) for frame in video.decode(audio=0)], 1)
        return frames, sound, sound.shape[1] / video.streams.audio[0].rate
