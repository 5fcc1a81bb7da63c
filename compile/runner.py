"""Run a block as a function of its weights and inputs: from a package, through torch.compile, or as a CUDA graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .. import families
from ..errors import QuenchError
from ..families.record import Arguments, Block
from ..kernels.gpu.tuning import capturing
from ..kernels.trace import marking
from ..quant.sharing import fusing
from ..quant.tree import is_own_method
from ..writing import no_room
from .arguments import by_name, mapped, signature, takes_tokens, varying
from .batches import Batch
from .closures import has_closure, outside_graphs
from .flatten import Unsupported
from .history import History, Process
from .host import Host, Memo, recall
from .options import CompileOptions
from .packages.identity import Code
from .packages.library import PackageLibrary
from .replay import Replayer
from .rules import tolerating_errors, tracing_rules
from .toolchain import missing_toolchain

INNER = "quench_inner_forward"  # where a block keeps another patch of its `forward` while a runner has that place
_PATCHED = "a hook or a patch of forward runs inside it"


class Compiler:
    """The compiled functions for one choice of settings. It holds no module, and so no weights."""

    def __init__(self, settings: CompileOptions, optional: bool = False) -> None:
        """If `optional`, a block that fails to compile runs eagerly, and CUDA graphs are used where they gain.

        It is then traced whole, so that no part of it has run when it fails.
        """
        self.settings = dataclasses.replace(settings, fullgraph=True) if optional else settings
        self.optional = optional
        self.untraceable: dict[type, str] = {}  # for this sampling run, as a patch may be the cause
        self.unbuildable: dict[type, str] = {}
        self.apart: dict[tuple[type, Hashable], bool] = {}  # whether a kind of call may run one sample at a time
        self.history = History(graphs_asked_for=settings.cuda_graphs)
        self.library, self.replayer = (
            PackageLibrary(settings, self.history),
            Replayer(self.history, not settings.cuda_graphs),
        )
        self._functions: dict[tuple[Callable[..., object], bool], Callable[..., object]] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> Compiler:
        return self  # copies of a model share graphs and packages

    def begin_run(self) -> None:
        self.library.forget_code()
        self.untraceable.clear()

    def compiled(self, function: Callable[..., object], whole: bool = True) -> Callable[..., object]:
        """Unless `whole`, it may be cut into several graphs, whatever the settings say."""
        if (function, whole) not in self._functions:
            arguments = self.settings.torch_arguments()
            arguments["fullgraph"] &= whole
            self._functions[function, whole] = torch.compile(function, **arguments)
        return self._functions[function, whole]


class _Held(NamedTuple):
    """A block whose weights are on its device."""

    block: nn.Module
    varies: bool  # whether its sizes are left open from the first graph on
    record: Block | None
    unpatched: bool
    memo: Memo | None

    @property
    def is_known(self) -> bool:
        """Whether it is one of the host's blocks that have no side effects, with no hook or patch of forward."""
        return self.unpatched and self.record is not None

    def regular(self, kwargs: Arguments) -> Arguments:
        return self.record.regular(kwargs) if self.record and self.unpatched else kwargs


def is_runner(forward: object) -> bool:
    return hasattr(getattr(forward, "__func__", None), "quench_runner")


class Runner:
    """Stands in for a block's `forward`. It is bound like a method, so it follows the block into copies."""

    def __init__(self, name: str, compiler: Compiler, host: Host) -> None:
        self.name, self.compiler, self.host = name, compiler, host

    def attach(self, block: nn.Module) -> None:
        state = vars(block)
        if "forward" in state and not is_own_method(block, "forward", state["forward"]):
            state[INNER] = state["forward"]

        # torch 2.11 traces no other kind of method.
        def forward(block: nn.Module, /, *args: object, **kwargs: object) -> object:
            return self(block, *args, **kwargs)

        # transformers reads the signature to decide what to pass.
        vars(forward).update(quench_runner=self, __signature__=signature(type(block).forward))
        state["forward"] = types.MethodType(forward, block)

    @staticmethod
    def detach(block: nn.Module) -> None:
        state = vars(block)
        if is_runner(state.get("forward")):
            del state["forward"]
            if INNER in state:
                state["forward"] = state.pop(INNER)

    def __call__(self, block: nn.Module, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return _function_of(block)(block, *args, **kwargs)
        with self.host.holding(self.name, block) as memo:
            return self._held(block, args, kwargs, memo)

    def _held(self, block: nn.Module, args: tuple[object, ...], kwargs: Arguments, memo: Memo | None) -> object:
        settings = self.compiler.settings
        unpatched = INNER not in vars(block) and recall(memo, "unpatched", lambda: _unpatched(block))
        record = None if INNER in vars(block) else families.block_record(block)
        varies = record is not None or (bool(self.name) and INNER not in vars(block) and takes_tokens(block))
        if varies:
            args, kwargs = by_name(block, args, kwargs)
        held = _Held(block, varies, record, unpatched, memo)
        reads: frozenset[str] | None = None
        if held.is_known:
            reads = frozenset()
        elif unpatched and (varies or settings.save_packages or settings.cuda_graphs):
            reads = self._code(held).names
        kwargs = self.host.simplify(kwargs, reads)
        with (
            marking(self.name) if settings.nvtx else contextlib.nullcontext(),
            fusing(block) if settings.fuse_qkv and unpatched else contextlib.nullcontext(),
        ):
            if self.compiler.optional and varies and reads is not None and self.host.can_cut(kwargs, reads):
                with self.host.cutting(kwargs, reads) as simpler:
                    return self._in_pieces(held, args, simpler, "another node's attention runs inside it")
            if (self.compiler.optional or not settings.fullgraph) and has_closure(args, kwargs):
                return self._in_pieces(held, args, kwargs, "it is given a function to call")
            if batch := self._batch(held, args, kwargs):
                return batch.per_sample(functools.partial(self._run, held))
            return self._run(held, args, kwargs)

    def _in_pieces(self, held: _Held, args: tuple[object, ...], kwargs: Arguments, why: str) -> object:
        self.compiler.history.graphs[self.name] = why
        tolerance = tolerating_errors() if self.compiler.optional else contextlib.nullcontext()
        with outside_graphs(args, kwargs) as (args, kwargs), tolerance:
            return self._launch(held, args, kwargs, whole=False)

    def _batch(self, held: _Held, args: tuple[object, ...], kwargs: Arguments) -> Batch | None:
        """Whether to run one sample at a time. For a block without a record, its first batch shows if that works."""
        settings, apart = self.compiler.settings, self.compiler.apart
        if not (held.varies and held.unpatched) or settings.dynamic != "auto" or settings.backend == "none":
            return None
        batch = Batch.of(args, kwargs, held.record.stacked if held.record else ())
        if batch is None or held.record:
            return batch
        others = (value for name, value in kwargs.items() if name != "transformer_options")
        if batch.size != self.host.batch or any(isinstance(value, (dict, list)) for value in (*args, *others)):
            return None  # its rows are no samples, or it may keep state there
        if (key := (type(held.block), batch.form)) not in apart:
            apart[key] = batch.comes_apart(lambda args, kwargs: type(held.block).forward(held.block, *args, **kwargs))
        return batch if apart[key] else None

    def _run(self, held: _Held, args: tuple[object, ...], kwargs: Arguments) -> object:
        compiler, history = self.compiler, self.compiler.history
        unasked = compiler.optional and self.host.device_of(held.block).type == "cuda"
        if not compiler.settings.cuda_graphs and not unasked:
            return self._launch(held, args, kwargs)
        try:
            if refusal := self._graph_refusal(held, kwargs):
                raise Unsupported(refusal)
            out = compiler.replayer.run(
                self.name, held.block, functools.partial(self._launch, held), args, kwargs, held.memo
            )
        except Unsupported as why:
            history.graphs[self.name] = str(why)
            out = self._launch(held, args, kwargs)
        if compiler.settings.captures:
            reason = history.graphs[self.name]
            history.ran(self.name, "eager" if reason else "cuda graph", reason and f"no CUDA graph, as {reason}")
        return out

    def _graph_refusal(self, held: _Held, kwargs: Arguments) -> str | None:
        """A graph replays kernels and no Python. Only with backend none does the user vouch for a block's code."""
        settings, way = self.compiler.settings, self.compiler.history.ways.get(self.name)
        if not held.unpatched:
            return _PATCHED
        if refusal := self.host.graph_refusal(kwargs, not settings.cuda_graphs):
            return refusal
        traced = way == "package" or (settings.fullgraph and way == "torch.compile")
        if settings.captures or (settings.cuda_graphs and traced):
            return None
        if not settings.cuda_graphs and way == "eager":
            return "it is not compiled"
        if not held.is_known:
            return "its code is not known to be free of side effects"
        foreign = self._code(held).packages - families.BLOCK_PACKAGES
        return f"it may run code from {min(foreign)}" if foreign else None

    def _code(self, held: _Held) -> Code:
        return recall(held.memo, "code", lambda: self.compiler.library.code_of(held.block, self.host))

    def _launch(self, held: _Held, args: tuple[object, ...], kwargs: Arguments, whole: bool = True) -> object:
        compiler, block, kind = self.compiler, held.block, type(held.block)
        reason = "backend is none" if compiler.settings.backend == "none" else None
        if compiler.settings.save_packages:
            try:
                if not held.unpatched:
                    raise Unsupported(_PATCHED)
                out = compiler.library.run(block, args, held.regular(kwargs), held.varies, self.host, held.memo)
                compiler.history.ran(self.name, "package")
                return out
            except Unsupported as why:
                reason = self._fall_back(block, why)
        reason = reason or compiler.unbuildable.get(kind) or compiler.untraceable.get(kind)
        if not reason:
            try:
                return self._compiled(held, args, kwargs, whole)
            except torch._dynamo.exc.TorchDynamoException as error:
                if not whole or capturing(self.host.device_of(block)):  # a part has run, or only the capture is lost
                    raise
                reason = self._failed(kind, error)
        compiler.history.ran(self.name, "eager", reason)
        return _function_of(block)(block, *args, **kwargs)

    def _failed(self, kind: type, error: Exception) -> str:
        cause = str(error).strip().partition("\n\n")[0][:600]
        if words := no_room(error):
            cause = f"{words}. Make room for torch's cache (TORCHINDUCTOR_CACHE_DIR) and the temporary files"
        elif not self.compiler.optional:
            remedy = "Turn fullgraph off" if self.compiler.settings.fullgraph else "Leave it out with keys"
            raise QuenchError(
                f"Could not compile {self.name or 'the model'} ({kind.__name__}). {remedy}, try another "
                f"backend, or run without compiling. The compiler said: {cause}"
            ) from error
        built = isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
        failures = self.compiler.unbuildable if built else self.compiler.untraceable
        failures[kind] = f"it could not be compiled: {' '.join(cause.split())[:200]}"
        self.compiler.history.note(f"{kind.__name__} runs eagerly, as {failures[kind]}")
        return failures[kind]

    def _fall_back(self, block: nn.Module, why: Unsupported) -> str | None:
        """From a package. Returns the reason to run eagerly, or None to use torch.compile."""
        kind = type(block).__name__
        if self.compiler.settings.strict_packages:
            raise QuenchError(f"{kind} cannot run from a package, as {why}. Turn strict_packages off.") from why
        missing = missing_toolchain(self.host.device_of(block))
        way = "eagerly" if missing else "through torch.compile"
        self.compiler.history.note(f"{kind} runs {way} and not from a package, as {why}.")
        return missing

    def _compiled(self, held: _Held, args: tuple[object, ...], kwargs: Arguments, whole: bool) -> object:
        settings, block = self.compiler.settings, held.block
        kwargs = held.regular(kwargs)
        if settings.dynamic != "false" and held.varies:
            args, kwargs = mapped(varying, args, kwargs, lists=held.record is not None)
        with self._watching(block), tracing_rules():
            out = self.compiler.compiled(_function_of(block), whole)(block, *args, **kwargs)
        self.compiler.history.ran(self.name, "torch.compile")
        # A replayed graph writes its next result over this one.
        return tree_map_only(torch.Tensor, torch.clone, out) if settings.replays else out

    @contextlib.contextmanager
    def _watching(self, block: nn.Module) -> Iterator[None]:
        stats, failures = torch._dynamo.utils.counters["stats"], torch._dynamo.utils.guard_failures
        before = stats["unique_graphs"]
        failed = {code: len(reasons) for code, reasons in failures.items()}
        try:
            yield
        finally:
            if added := stats["unique_graphs"] - before:
                Process.graphs_compiled += added
                guards = [str(r) for code, reasons in failures.items() for r in reasons[failed.get(code, 0) :]]
                if guards and self.name in self.compiler.history.blocks:
                    self.compiler.history.recompiles.append(
                        {"block": self.name, "guard": guards[0].partition("  #")[0][:300]}
                    )


def _function_of(block: nn.Module) -> Callable[..., object]:
    return _call_inner if INNER in block.__dict__ else type(block).forward


def _call_inner(block: nn.Module, /, *args: object, **kwargs: object) -> object:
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
