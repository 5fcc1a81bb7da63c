"""What stock nodes take beside a MODEL: small random instances of the host's own classes."""

import types

import comfy.clip_vision
import comfy.ldm.anima.lllite as lllite
import comfy.ldm.lumina.controlnet
import comfy.ldm.models.autoencoder
import comfy.ldm.supir.supir_modules as supir
import comfy.ldm.wan.uni3c
import comfy.ldm.wan.vae
import comfy.model_patcher
import comfy.ops
import comfy.sd
import folder_paths
import torch
from comfy_extras import nodes_model_patch as patches
from safetensors.torch import save_file

from ..models import lora_tensors, random_weights
from .families import WIDTH, noise, weights_of

CPU = torch.device("cpu")
OPS = dict(operations=comfy.ops.manual_cast)


def lora(family):
    return lora_tensors(weights_of(family), size=0.3)


def write_files(folder):
    save_file(lora("wan"), folder / "lora.safetensors")
    layer = {"linear.0.weight": noise(WIDTH, WIDTH) * WIDTH**-0.5, "linear.0.bias": noise(WIDTH)}
    torch.save({WIDTH: [layer, layer]}, folder / "hypernetwork.pt")
    return {name: ([str(folder)], folder_paths.supported_pt_extensions) for name in ("loras", "hypernetworks")}


def frames(count, side):
    return noise(count, side, side, 3).sigmoid()


def video_vae():
    network = comfy.ldm.wan.vae.WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True])
    weights = random_weights(network, torch.float32)
    return comfy.sd.VAE({name: value + name.endswith("gamma") for name, value in weights.items()})


def image_vae(channels):
    sizes = dict(double_z=True, z_channels=channels, resolution=256, in_channels=3, out_ch=3, ch=32, ch_mult=[1] * 4)
    params = dict(embed_dim=channels, ddconfig=sizes | dict(num_res_blocks=1, attn_resolutions=[], dropout=0.0))
    weights = random_weights(comfy.ldm.models.autoencoder.AutoencoderKL(**params), torch.float32)
    return comfy.sd.VAE(weights, config={"params": params})


def audio_vae():
    """A stand-in: the node only puts what it encodes into the conditioning."""
    return types.SimpleNamespace(encode=lambda waveform: noise(1, 8, 4, 16))


def vision_output():
    output = comfy.clip_vision.Output()
    output.all_hidden_states, output.penultimate_hidden_states = noise(1, 20, 9, 32), noise(1, 9, 32)
    return output


def _model_patch(network):
    network.load_state_dict(random_weights(network, torch.float32))
    return comfy.model_patcher.ModelPatcher(network.requires_grad_(False), CPU, CPU)


def anima_lllite():
    parts = {"lllite_conditioning1": lllite.AnimaLLLiteConditioning(3, 16, 16, 0, (), **OPS)}
    for block in range(3):
        for target in ("self_attn_q_proj", "self_attn_v_proj", "cross_attn_q_proj", "mlp_layer1"):
            parts[f"lllite_dit_blocks_{block}_{target}"] = lllite.AnimaLLLiteModule(128, 16, 16, **OPS)
    return _model_patch(lllite.AnimaLLLite(torch.nn.ModuleDict(parts).state_dict(), {}, **OPS))


def qwen_control():
    return _model_patch(patches.QwenImageBlockWiseControlNet(num_layers=3, dim=128, **OPS))


def zimage_control():
    sizes = dict(dim=256, n_heads=2, n_kv_heads=2, n_control_layers=15, additional_in_dim=17, refiner_control=True)
    network = comfy.ldm.lumina.controlnet.ZImage_Control(**sizes, **OPS)
    del network.control_layers[2:]  # one serves two of the model's three blocks
    return _model_patch(network)


def uni3c():
    sizes = dict(conv_out_dim=128, dim=128, ffn_dim=128, time_embed_dim=128, out_proj_dim=128)
    return _model_patch(comfy.ldm.wan.uni3c.WanUni3CControlnet(**sizes, num_heads=1, num_layers=2, **OPS))


def uso_projector():
    return _model_patch(patches.SigLIPMultiFeatProjModel(9, 2, 32, WIDTH, **OPS))


def multitalk():
    sizes = dict(intermediate_dim=8, in_dim=160, out_dim=16, context_tokens=4, num_layers=3)
    return _model_patch(patches.MultiTalkModelPatch(**sizes, **OPS))


def supir_control():
    """The host's class has the sizes of SDXL built in, so its parts are put together for the small UNet."""
    network = torch.nn.Module()
    sizes = dict(model_channels=64, num_res_blocks=1, channel_mult=(1, 2), transformer_depth=(1, 1))
    network.control_model = supir.GLVControl(**sizes, context_dim=WIDTH, **OPS)
    adapters = [supir.ZeroSFT(own, own, joined, **OPS) for own, joined in ((64, 64), (64, 128), (64, 128), (128, 128))]
    adapters.insert(2, supir.ZeroCrossAttn(64, 128, **OPS))
    network.project_modules = torch.nn.ModuleList([*adapters, supir.ZeroSFT(128, 128, **OPS)])
    return _model_patch(network)
