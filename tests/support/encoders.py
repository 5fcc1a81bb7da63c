"""Text encoders from transformers, as small as the host's detection allows."""

import contextlib
import shutil

import pytest
import torch

from .checkpoints import need_sdnq
from .diffusers_families import randomized
from .host import require_host

HOST = require_host()

PROMPTS = (
    "A red fox crossing a frozen river at dawn, photographed with a long lens, mist over the pines",
    "An oil painting of a crowded night market in the rain. Paper lanterns, steam from noodle stalls, a child in a "
    "yellow coat looks at goldfish, and a sign above the door reads OPEN LATE in green neon letters.",
)


def tiny_t5(kind="T5"):
    """The host tells T5-XXL and UMT5-XXL by their depth and the width of their MLPs."""
    import transformers

    sizes = dict(vocab_size=32128, d_model=8, d_kv=8, num_heads=2, d_ff=10240, num_layers=24)
    config = getattr(transformers, f"{kind}Config")(**sizes, feed_forward_proj="gated-gelu")
    return randomized(getattr(transformers, f"{kind}EncoderModel")(config))


def tiny_qwen(kind):
    """The host tells Qwen3-4B by its width, and Qwen2.5-3B by that of its keys."""
    import transformers

    sizes = dict(vocab_size=500, intermediate_size=32, num_hidden_layers=3, rope_theta=1e6, num_attention_heads=2)
    if kind == "qwen3":
        return randomized(
            transformers.Qwen3Model(transformers.Qwen3Config(**sizes, hidden_size=2560, num_key_value_heads=1))
        )
    config = transformers.Qwen2Config(**sizes, hidden_size=256, num_key_value_heads=2)
    return randomized(transformers.Qwen2ForCausalLM(config))


def write_sdnq_encoder(folder, model, **settings):
    """Returns the model as sdnq decodes it: transformers' T5 casts activations to the type of packed codes."""
    sdnq = need_sdnq()
    from sdnq.loader import save_sdnq_model

    settings = {"quant_embedding": True, "add_skip_keys": False, "dequantize_fp32": True, "svd_steps": 1} | settings
    with torch.inference_mode(False), torch.no_grad():
        model = sdnq.sdnq_post_load_quant(model, quantization_config=sdnq.SDNQConfig(**settings))
        save_sdnq_model(model, str(folder))
        return sdnq.dequantizer.dequantize_sdnq_model(model)


def add_vocabulary(folder):
    folder.mkdir(parents=True)
    shutil.copy(HOST / "comfy" / "text_encoders" / "t5_pile_tokenizer" / "tokenizer.model", folder / "spiece.model")


def t5_small():
    from huggingface_hub import snapshot_download

    for offline in (True, False):
        with contextlib.suppress(Exception):
            files = ["config.json", "model.safetensors"]
            return snapshot_download("google-t5/t5-small", allow_patterns=files, local_files_only=offline)
    pytest.skip("google-t5/t5-small could not be downloaded")


def encode(clip, text=PROMPTS[0]):
    """The conditioning without padding, and its tokens."""
    ((name, (pairs,)),) = clip.tokenize(text).items()
    pairs = [pair for pair in pairs if pair[0]]
    return clip.encode_from_tokens({name: [pairs]}), torch.tensor([[token for token, _ in pairs]])
