"""The settings of compiling, checked in one place for the node and the Python API."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import QuenchError
from ..limits import check_depth
from ..quant.options import flag, one_of, with_defaults
from ..quant.patterns import split_patterns

SCOPES = ("blocks", "model")
BACKENDS = ("inductor", "cudagraphs", "aot_eager", "eager", "none")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
DYNAMIC = ("auto", "true", "false")
_FLAGS = ("fullgraph", "save_packages", "cuda_graphs", "fuse_qkv", "nvtx", "strict_packages")


@dataclass(frozen=True)
class CompileOptions:
    scope: str = "blocks"
    keys: tuple[str, ...] = ()
    backend: str | Callable[..., object] = "inductor"
    mode: str = "default"
    fullgraph: bool = False
    dynamic: str = "auto"
    options: Mapping[str, object] | None = None
    save_packages: bool = False
    cuda_graphs: bool = False
    fuse_qkv: bool = False
    nvtx: bool = False
    strict_packages: bool = False

    @classmethod
    def parse(cls, **options: object) -> CompileOptions:
        given = with_defaults(cls, options)
        backend = given["backend"]
        if not callable(backend) and backend not in BACKENDS:
            backend = one_of("backend", backend, torch.compiler.list_backends(exclude_tags=()))
        settings = cls(
            scope=one_of("scope", given["scope"], SCOPES),
            keys=split_patterns(given["keys"], "keys"),
            backend=backend,
            mode=one_of("mode", given["mode"], MODES),
            dynamic=one_of("dynamic", given["dynamic"], DYNAMIC),
            options=_options(given["options"]),
            **{name: flag(name, given[name]) for name in _FLAGS},
        )
        settings._check_backend_takes_them()
        return settings

    def torch_arguments(self) -> dict[str, Any]:
        """For torch.compile, which refuses a mode together with options: those are merged over the mode's own."""
        mode, options = None if self.mode == "default" else self.mode, dict(self.options or {}) or None
        if mode and options and self.backend == "inductor":
            mode, options = None, torch._inductor.list_mode_options(mode) | options
        dynamic = {"auto": None, "true": True, "false": False}[self.dynamic]
        return {
            "backend": self.backend,
            "options": options,
            "mode": mode,
            "fullgraph": self.fullgraph,
            "dynamic": dynamic,
        }

    @property
    def replays(self) -> bool:
        """Whether torch would use CUDA graphs."""
        default = self.mode in ("reduce-overhead", "max-autotune")
        return self.backend == "cudagraphs" or bool((self.options or {}).get("triton.cudagraphs", default))

    @property
    def captures(self) -> bool:
        """Whether blocks run as CUDA graphs of our own, and are not compiled."""
        return self.cuda_graphs and self.backend == "none"

    def _check_backend_takes_them(self) -> None:
        if self.save_packages and self.backend != "inductor":
            raise QuenchError("save_packages: only Inductor builds packages. Turn it off, or use backend inductor.")
        if self.strict_packages and not self.save_packages:
            raise QuenchError("strict_packages: it has no effect alone. Turn it off, or turn save_packages on.")
        if self.backend in BACKENDS[1:] and (self.options or self.mode != "default"):
            field = "options" if self.options else "mode"
            raise QuenchError(f"{field}: backend {self.backend} would ignore it. Clear it, or use backend inductor.")
        if self.options:
            try:
                torch.compile(_nothing, **self.torch_arguments())
            except (RuntimeError, TypeError) as error:
                cause = str(error).partition(", known options")[0][:500]
                raise QuenchError(
                    f"options: {cause}. Remove or correct it; torch._inductor.list_options() has the valid names."
                ) from error


def _nothing() -> None:
    pass


def _options(value: object) -> dict[str, object] | None:
    example = 'Write a JSON object such as {"epilogue_fusion": true}, or leave it empty.'
    if isinstance(value, str):
        try:
            value = json.loads(value.lstrip("\ufeff").strip() or "null")
            check_depth(value)
        except (ValueError, RecursionError) as error:
            raise QuenchError(f"options: not valid JSON ({error}). {example}") from None
    if value is not None and not isinstance(value, Mapping):
        raise QuenchError(f"options: got {value!r:.80}. {example}")
    return dict(value) if value else None
