"""Weak adapters of every kind, under the keys that ComfyUI's Load LoRA reads."""

import math

import torch

SIZE = 0.02  # about how far each moves a weight, as a share of its spread


def _lora(w, randn, rank=4):
    up = randn(len(w), rank, *[1] * (w.ndim - 2)) * SIZE * w.std()
    return {"lora_up.weight": up, "lora_down.weight": randn(rank, *w.shape[1:]), "alpha": torch.tensor(2.0)}


def _locon(w, randn):
    if w.ndim != 4:
        return _lora(w, randn)
    mid = {"lora_mid.weight": randn(4, 4, *w.shape[2:]) / 2, "lora_down.weight": randn(4, w.shape[1], 1, 1)}
    return _lora(w, randn) | mid


def _loha(w, randn):
    parts = {f"hada_w{n}_b": randn(3, w[0].numel()) for n in "12"}
    return parts | {"hada_w1_a": randn(len(w), 3) * SIZE * w.std(), "hada_w2_a": randn(len(w), 3) / 3}


def _lokr(w, randn):
    return {"lokr_w1": randn(4, 2), "lokr_w2": randn(len(w) // 4, w.shape[1] // 2, *w.shape[2:]) * SIZE * w.std()}


def _lokr_low_rank(w, randn):
    left = {"lokr_w1_a": randn(2, 1), "lokr_w1_b": randn(1, 4), "alpha": torch.tensor(2.0)}
    return left | {"lokr_w2_a": randn(len(w) // 2, 4) * SIZE * w.std(), "lokr_w2_b": randn(4, w[0].numel() // 4)}


def _glora(w, randn):
    parts = {"a1.weight": randn(w.shape[1], 2) * SIZE / math.sqrt(w.shape[1]), "a2.weight": randn(2, w.shape[1])}
    return parts | {"b1.weight": randn(len(w), 2) * SIZE * w.std() / 2, "b2.weight": randn(2, w[0].numel())}


def _oft(w, randn):
    return {"oft_blocks": randn(len(w) // 4, 4, 4) * SIZE / 4}


def _boft(w, randn):
    return {"oft_blocks": randn(2, len(w) // 4, 4, 4) * SIZE / 4, "alpha": torch.tensor(0.0)}


def _with_dora(make, dim=0):
    def made(w, randn):
        norms = w.square().sum([other for other in range(w.ndim) if other != dim], keepdim=True).sqrt()
        return make(w, randn) | {"dora_scale": norms * (1 + SIZE * randn(*norms.shape))}

    return made


KINDS = {
    "lora": _lora,
    "locon": _locon,
    "loha": _loha,
    "lokr": _lokr,
    "lokr_low_rank": _lokr_low_rank,
    "glora": _glora,
    "oft": _oft,
    "boft": _boft,
    "diff": lambda w, randn: {"diff": randn(*w.shape) * SIZE * w.std()},
    "dora": _with_dora(_lora),
    "dora_by_columns": _with_dora(_lora, 1),
    "loha_dora": _with_dora(_loha),
    "lokr_dora": _with_dora(_lokr),
    "lokr_dora_by_columns": _with_dora(_lokr, 1),
    "glora_dora": _with_dora(_glora),
    "oft_dora": _with_dora(_oft),
}


def adapter_tensors(kind, weights, seed=0):
    """`weights` are by the name of their layer in a LoRA file."""
    generator = torch.Generator().manual_seed(seed)
    made = {name: KINDS[kind](w.float(), lambda *s: torch.randn(s, generator=generator)) for name, w in weights.items()}
    return {f"{name}.{part}": tensor for name, parts in made.items() for part, tensor in parts.items()}


def make_adapter(kind, model, seed=0, only="blocks"):
    weights = {
        key.removesuffix(".weight"): w
        for key, w in model.model.state_dict().items()
        if only in key and key.endswith(".weight") and w.ndim > 1 and not len(w) % 8 and not w.shape[1] % 4
    }
    return adapter_tensors(kind, weights, seed)
