"""LTX-2. Video and audio are two streams, which attend to themselves, to the text and to each other."""

from __future__ import annotations

from ..errors import QuenchError
from .record import Anatomy, Arguments, Block, Family

_TIMES = ("timestep", "cross_scale_shift_timestep", "cross_gate_timestep")
_STREAMS = {"v": "video", "a": "audio"}


def _opened(arguments: Arguments, divided: bool) -> Arguments:
    arguments = arguments | dict(zip(_STREAMS.values(), arguments["x"], strict=True)) | {"x": None}
    if divided and hasattr(arguments.get("self_attention_mask"), "guide_start"):
        raise QuenchError(
            "LTX-2's guides with a strength or a mask cannot be divided with the tokens. Use only cfg_size, dp_size "
            "and tp_size, or remove Quench Parallel."
        )
    for name in (f"{stream}_{time}" for stream in _STREAMS for time in _TIMES) if divided else ():
        by_frame = arguments[name]  # a tensor, or the host's record around one
        arguments[name] = by_frame.data.unsqueeze(2)
    return arguments


def _closed(arguments: Arguments) -> Arguments:
    arguments["x"] = tuple(map(arguments.pop, _STREAMS.values()))
    return arguments


_ANATOMY = Anatomy(
    streams=("video", "audio"),
    results=("video", "audio"),
    heads=("attn1.heads", "audio_attn1.heads"),
    follows={f"{short}_{name}": stream for short, stream in _STREAMS.items() for name in ("pe", "cross_pe")},
    frames={f"{short}_{time}": stream for short, stream in _STREAMS.items() for time in _TIMES},
    keys={
        **dict.fromkeys(("attn1", "video_to_audio_attn"), "video"),
        **dict.fromkeys(("audio_attn1", "audio_to_video_attn"), "audio"),
        **dict.fromkeys(("attn2", "audio_attn2")),
    },
    opened=_opened,
    closed=_closed,
    opens=("*ff.net.0.proj",),
    closes=("*ff.net.2",),
)
_BLOCK = Block(takes=("x", *_ANATOMY.follows, *_ANATOMY.frames), anatomy=_ANATOMY)
LTX2 = Family(
    {"comfy.ldm.lightricks.av_model.BasicAVTransformerBlock": _BLOCK},
    audio={
        "LTXAVModel": lambda network, frames: (network.num_audio_channels, frames + 1, network.audio_frequency_bins)
    },
)
