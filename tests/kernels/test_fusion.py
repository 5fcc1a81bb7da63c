"""The fused quantizing step: the pass that finds it, and its kernel on a card or in the interpreter."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

from comfyui_quench.compile.fusion import FuseQuantize
from comfyui_quench.kernels import dispatch, ops
from comfyui_quench.kernels.branch import pack_branch
from comfyui_quench.kernels.gpu import trials, tuning
from comfyui_quench.kernels.joined import load_group
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.kernels.trace import AFTER, recording
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec
from support import error
from support.gpu import DEVICE, Pinned, make_backend, needs_triton, on_device
from support.gpu_targets import TARGETS, assert_fit, compiling, empty

WIDTH, TOKENS = 96, 17
slow = pytest.mark.slow


def modulated(linear, x, y, vector):
    return (linear(F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + vector[:, :1]) + vector[:, 1:]),)


def residual(linear, x, y, vector):
    x = torch.addcmul(x, vector[:, :1], y)
    return (linear(F.rms_norm(x, x.shape[-1:], vector[0, 1], 1e-6)), x)


def needed_earlier(linear, x, y, vector):
    x = x + y
    return (x.cumsum(1), linear(F.relu(x)))


def gated(linear, x, y, vector):
    return (linear(F.silu(x) * y), linear(F.gelu(y) * x))


def side_by_side(linear, x, y, vector):
    heads = x.view(2, -1, TOKENS, WIDTH // 4)[:, :2].transpose(1, 2).flatten(2)
    return (linear(torch.cat([F.gelu(y[..., 8 : 8 + WIDTH // 2], approximate="tanh"), heads], 2)),)


def some_tokens(linear, x, y, vector):
    return (linear(torch.cat([x, y], 1).view(2, 4, -1, WIDTH // 4).transpose(1, 2).flatten(2)[:, 3:]),)


def shared(linear, x, y, vector):
    x = F.layer_norm(x, x.shape[-1:], vector[0, 0], vector[0, 1])
    return (linear(x), linear(x, 1), linear(x, 2))


def across_tokens(linear, x, y, vector):
    return (linear(x.softmax(1).sin()),)


BLOCKS = {
    modulated: ["fused_norm_modulation_quantize"],
    residual: ["fused_residual_norm_modulation_quantize"],
    needed_earlier: ["fused_pointwise_quantize"],
    gated: ["fused_silu_quantize", "fused_gelu_quantize"],
    side_by_side: ["fused_heads_gelu_cat_quantize"],
    some_tokens: ["fused_heads_quantize"],
    shared: ["fused_norm_modulation_quantize"],
    across_tokens: [],
}
BY_NAME = {block.__name__: block for block in BLOCKS}


def fused(block, linear, inputs):
    """The block as a graph of Inductor's ops after the pass, and the prologues in it."""
    graphs = []

    def compiler(graph, _):
        FuseQuantize((inputs[0].device.type,))(graph.graph)
        graph.graph.lint()
        graph.recompile()
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    run = torch.compile(lambda *given: block(linear, *given), backend=backend, fullgraph=True, dynamic=False)
    with torch.no_grad():
        results = run(*inputs)
    groups = [load_group(n.args[2]) for n in graphs[0].graph.find_nodes(op="call_function", target=ops.joined_linear)]
    return results, [group.prologue for group in groups]


def compare(name, dtype=torch.float32, weights="int8", hadamard=False, rank=0, activations="int8", bound=2e-3):
    """Against float64 on the decoded weights, the fused block may not be further off than the unfused one."""
    block, spec = BY_NAME[name], make_spec((24, WIDTH), "linear", weights, hadamard=hadamard)
    packed = [fit(torch.randn(24, WIDTH) / 8, [spec]).to(DEVICE) for _ in range(3)]
    planes, specs, bias = [one.planes for one in packed], dump_specs((spec,)), torch.randn(24).to(DEVICE, dtype)
    up, down = (torch.randn(shape).to(DEVICE, dtype) / 4 for shape in ((24, rank), (rank, WIDTH)))
    branch = pack_branch([(up, down)] if rank else [], dtype, DEVICE)
    inputs = [torch.randn(2, size, WIDTH).to(DEVICE, dtype) for size in (TOKENS, TOKENS, 2)]

    def linear(x, index=0):
        return ops.linear(x, [], planes[index], bias, branch, specs, activations, str(index))

    def exact(x, index=0):
        return F.linear(x, packed[index].decode().double() + up.double() @ down.double(), bias.double())

    trace, unfused = {}, block(linear, *inputs)
    with recording(trace):
        found, prologues = fused(block, linear, inputs)
    assert [prologue.name for prologue in prologues] == BLOCKS[block]
    for ours, theirs, right in zip(found, unfused, block(exact, *(x.double() for x in inputs)), strict=True):
        assert ours.dtype == theirs.dtype and ours.shape == theirs.shape
        assert error(ours, theirs) <= bound and error(ours, right) <= 1.05 * error(theirs, right) + 1e-6
    return trace


@pytest.mark.parametrize("name", BY_NAME)
def test_the_pass_keeps_the_result(name):
    compare(name)


def on_a_card(patch, tuner=None):
    backend = make_backend(tuned=tuner is None)
    backend.tuner = tuner or backend.tuner
    for module in (ops, dispatch):
        patch.setattr(module, "backend_for", lambda device: backend)
    return backend


@needs_triton
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("modulated", {"hadamard": True}),
        ("residual", {"weights": "uint8", "dtype": torch.bfloat16, "bound": 2e-2}),
        ("side_by_side", {"rank": 4}),
        ("shared", {}),
        pytest.param("gated", {"weights": "float8_e4m3fn", "activations": "fp8", "bound": 1e-2}, marks=slow),
        pytest.param("needed_earlier", {"weights": "uint4", "hadamard": True}, marks=slow),
        pytest.param("some_tokens", {"dtype": torch.float16}, marks=slow),
        pytest.param("shared", {"rank": 8}, marks=slow),
    ],
)
@on_device
def test_the_kernel_keeps_the_result(name, options):
    with pytest.MonkeyPatch.context() as patch:
        backend = on_a_card(patch, Pinned())
        if backend.refusal(options.get("activations", "int8")):
            pytest.skip("this card has no fp8")
        kernel, reason = compare(name, **options)["0"]
    assert kernel.endswith(AFTER + BLOCKS[BY_NAME[name]][-1]) and reason is None
    assert kernel.startswith("int8_triton_joined") == (name == "shared" and not options and not backend.why_no_dot())


@needs_triton
@pytest.mark.parametrize("works", [True, False])
@on_device
def test_the_kernels_pass_their_trials_and_one_that_fails_gives_way(works):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDNQ_USE_TRITON_MM", "1")
        backend = on_a_card(patch)
        patch.setattr(trials, "_ROWS", 33)
        patch.setattr(tuning, "BUCKET_ROWS", (32, 33))
        patch.setattr(tuning, "best_times", lambda device, calls: range(len(calls)))
        if not works:
            patch.setattr("comfyui_quench.kernels.gpu.prologue.prepare", lambda *_: lambda *_: 1 / 0)
        kernel, reason = compare("shared" if works else "side_by_side")["0"]
    if works:
        assert AFTER in kernel and not backend.tuner._failures, backend.tuner._failures
    else:
        assert AFTER not in kernel and "ZeroDivisionError" in reason


def prologue_of(name, width):
    """Of one of the blocks above, as it would be at another width."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "WIDTH", width)
        spec = make_spec((8, width), "linear", "int8")
        planes = [torch.zeros(shape, dtype=dtype) for shape, dtype in spec.planes.values()]
        specs, seen = dump_specs((spec,)), []
        patch.setattr(ops, "group_plan", _noting(ops.group_plan, seen))
        inputs = [torch.zeros(2, size, width, dtype=torch.bfloat16) for size in (TOKENS, TOKENS, 2)]
        _, (prologue, *_) = fused(
            BY_NAME[name], lambda x: ops.linear(x, [], planes, None, None, specs, "int8", ""), inputs
        )
    return prologue, [empty(1).new_empty_strided(x.shape, x.stride()) for x in seen[0]]


def _noting(group_plan, seen):
    class Noting:
        def __init__(self, *arguments):
            self.plan = group_plan(*arguments)
            self.operands, self.columns = self.plan.operands, self.plan.columns

        def __call__(self, inputs, every):
            seen.append(inputs)
            return self.plan(inputs, every)

    return Noting


@needs_triton
@pytest.mark.parametrize("arch", [pytest.param(arch, marks=() if arch == "sm_86" else slow) for arch in TARGETS])
def test_machine_code_holds_a_whole_row_in_registers(arch):
    cases = [("residual", 3072, 256), ("side_by_side", 15360, 256), ("gated", 10240, 0), ("modulated", 640, 128)]
    for name, width, hadamard in cases[: 2 if arch == "sm_86" else None]:
        prologue, inputs = prologue_of(name, width)
        with compiling(arch) as (backend, built):
            make = backend.prologue(prologue, tuple(x.dtype for x in inputs), (torch.int8, hadamard), False)
            make(inputs, False), make(inputs, True)
        assert len(built) == 1, "a LoRA, which needs the floats too, compiles nothing"
        assert_fit(built, arch)
        assert "ptx" not in built[0].kernel.asm or "ld.global.v4.b32" in built[0].code
