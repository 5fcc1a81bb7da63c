"""Run a block through torch.compile: one graph for its class, with the weights as arguments."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config
from torch import nn
from torch.utils._pytree import tree_map_only

from ..errors import QuenchError
from ..quant.tree import is_own_method
from .arguments import by_name, varying, varying_dims
from .options import CompileOptions

INNER = "quench_inner_forward"  # where a block keeps another patch of its `forward` while a runner has that place


class Process:
    graphs_compiled = 0


@dataclass
class History:
    """What happened to the blocks of one compiled model, for the report."""

    blocks: dict[str, str | None] = field(default_factory=dict)  # name -> why it last ran eagerly, or None
    recompiles: list[dict[str, str]] = field(default_factory=list)


class Host:
    """What a runner needs from the program that owns the weights. This one serves plain modules."""

    def holding(self, name: str, block: nn.Module) -> AbstractContextManager[Any]:
        """Keep all of the block's weights on its device."""
        return contextlib.nullcontext()

    def simplify(self, arguments: dict[str, Any], unpatched: bool) -> dict[str, Any]:
        """Keyword arguments without what would tie a graph to one block or one step."""
        return arguments


class Compiler:
    """The compiled functions for one choice of settings. It holds no module, and so no weights."""

    def __init__(self, settings: CompileOptions) -> None:
        self.settings = settings
        self.history = History()
        self._functions: dict[Callable[..., Any], Callable[..., Any]] = {}

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self._functions:
            self._functions[function] = torch.compile(function, **self.settings.torch_arguments())
        return self._functions[function]


class Runner:
    """Stands in for a block's `forward`. It is bound like a method, so it follows the block into copies."""

    __name__ = "forward"

    def __init__(self, name: str, compiler: Compiler, host: Host) -> None:
        self.name, self.compiler, self.host = name, compiler, host

    def attach(self, block: nn.Module) -> None:
        state = vars(block)
        if "forward" in state and not is_own_method(block, "forward", state["forward"]):
            state[INNER] = state["forward"]
        state["forward"] = types.MethodType(self, block)

    @staticmethod
    def detach(block: nn.Module) -> None:
        state = vars(block)
        if isinstance(getattr(state.get("forward"), "__func__", None), Runner):
            del state["forward"]
            if INNER in state:
                state["forward"] = state.pop(INNER)

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function = _call_inner if INNER in block.__dict__ else type(block).forward
        if torch.compiler.is_compiling():
            return function(block, *args, **kwargs)
        settings, dims = self.compiler.settings, varying_dims(block)
        known = dims is not None and INNER not in vars(block)
        if known:
            args, kwargs = (), by_name(block, args, kwargs)
        kwargs = self.host.simplify(kwargs, known and _unpatched(block))
        marked = known and settings.dynamic != "false"
        if dims is not None and marked:
            kwargs = {name: varying(value, dims[name]) if name in dims else value for name, value in kwargs.items()}
        with self.host.holding(self.name, block), self._watching(block), _tracing_rules(marked):
            out = self.compiler.compiled(function)(block, *args, **kwargs)
        self.compiler.history.blocks[self.name] = None
        # A replayed graph writes its next result over this one.
        return tree_map_only(torch.Tensor, torch.clone, out) if settings.replays else out

    @contextlib.contextmanager
    def _watching(self, block: nn.Module) -> Iterator[None]:
        stats, failures = torch._dynamo.utils.counters["stats"], torch._dynamo.utils.guard_failures
        before = stats["unique_graphs"]
        failed = {code: len(reasons) for code, reasons in failures.items()}
        try:
            yield
        except torch._dynamo.exc.TorchDynamoException as error:
            remedy = "Turn fullgraph off" if self.compiler.settings.fullgraph else "Leave it out with keys"
            cause = str(error).strip().partition("\n\n")[0][:600]
            raise QuenchError(
                f"Could not compile {self.name or 'the model'} ({type(block).__name__}). {remedy}, try another "
                f"backend, or run without compiling. The compiler said: {cause}"
            ) from error
        finally:
            if added := stats["unique_graphs"] - before:
                Process.graphs_compiled += added
                guards = [str(r) for code, reasons in failures.items() for r in reasons[failed.get(code, 0) :]]
                if guards and self.name in self.compiler.history.blocks:
                    self.compiler.history.recompiles.append(
                        {"block": self.name, "guard": guards[0].partition("  #")[0][:300]}
                    )


def _call_inner(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(block, INNER)(*args, **kwargs)


def _unpatched(block: nn.Module) -> bool:
    """Whether only the classes' own code runs inside the block."""
    return not any(
        child._forward_hooks
        or child._forward_pre_hooks
        or ("forward" in vars(child) and not is_own_method(child, "forward", child.forward))
        for child in block.modules()
        if child is not block
    )


@contextlib.contextmanager
def _tracing_rules(marked: bool) -> Iterator[None]:
    dynamo = torch._dynamo.config.patch(
        # All blocks of a class share the limit, which is 8, and past it they would silently run eagerly.
        recompile_limit=1024,
        accumulated_recompile_limit=1 << 16,
        skip_nnmodule_hook_guards=False,  # else a hook in one block is lost in the graph that another made
        force_nn_module_property_static_shapes=False,  # the side branch's length varies
    )
    # No assuming that two sizes are equal because they are now, or that a batch of one will stay one.
    with dynamo, shape_config.patch(use_duck_shape=False, backed_size_oblivious=marked):  # type: ignore[attr-defined]
        yield
