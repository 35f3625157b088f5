"""Has Inductor write FlexAttention's kernels for our soft cap and mask, and Triton compile them for a GPU.

`test_triton.py` runs it. Tensors are on the meta device, and Inductor stops at each kernel's source.
"""

import re
import runpy
from types import SimpleNamespace

import pytest
import torch
import triton
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import choices, codecache, compile_fx, decomposition
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic
from torch.nn.attention import flex_attention
from triton.backends.compiler import GPUTarget

from torch_5d.kernels.attention import flex, slices

META = torch.device("meta")
SHARED_MEMORY = 99 * 2**10  # of a block on an L40S, which is the least of any GPU from Ampere on


@pytest.fixture(autouse=True)
def l40s(monkeypatch):
    properties = DeviceProperties("cuda", 0, multi_processor_count=142, cc=89, major=8, warp_size=32)
    limits = SimpleNamespace(shared_memory_per_block_optin=SHARED_MEMORY)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: limits)
    monkeypatch.setattr(DeviceProperties, "create", lambda _: properties)
    monkeypatch.setattr(choices.InductorChoices, "get_config_heuristics", lambda *_: CUDAConfigHeuristic())
    monkeypatch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "")
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(triton_heuristics, "template", lambda **options: lambda kernel: (kernel, options))
    common.init_backend_registration()
    common.register_backend_for_device(
        "meta", TritonScheduling, common.get_wrapper_codegen_for_device("cuda")
    )


def blank(value, sizes):
    """Like a traced `value`, where its symbols have these `sizes`."""
    if isinstance(value, torch.Tensor):
        shape, strides = ([blank(n, sizes) for n in x] for x in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=META)
    return int(value.node.expr.subs(sizes)) if isinstance(value, torch.SymInt) else value


def lowering(sources, monkeypatch):
    """A backend of `torch.compile` that adds to `sources`, and computes nothing."""

    def stop(source, *_, **__):
        sources.append(source)
        raise RuntimeError("Stopped at the source.")

    def lower(graph, inputs):
        results = [node and node.meta["val"] for node in graph.graph.output_node().args[0]]
        with pytest.raises(RuntimeError, match="Stopped at the source"):
            compile_fx.compile_fx_inner(graph, inputs)

        def run(*given):
            sizes = {
                x.node.expr: n for x, n in zip(inputs, given, strict=True) if isinstance(x, torch.SymInt)
            }
            return [blank(x, sizes) for x in results]

        return make_boxed_func(run)

    monkeypatch.setattr(codecache.PyCodeCache, "load", stop)
    table = decomposition.select_decomp_table()
    return aot_autograd(fw_compiler=lower, bw_compiler=lower, decompositions=table)


def shared_memory(source, path):
    path.write_text(source)
    kernel, options = runpy.run_path(path)[re.search(r"def (triton_\w+)", source)[1]]
    signature = options["triton_meta"]["signature"]
    pointers = [i for i, kind in enumerate(signature.values()) if kind.startswith("*")]
    program = triton.compiler.ASTSource(
        kernel, signature, attrs={(i,): [["tt.divisibility", 16]] for i in pointers}
    )
    launch = {name: options[name] for name in ("num_warps", "num_stages")}
    return triton.compile(program, GPUTarget("cuda", 89, 32), launch).metadata.shared


def test_gemma_2s_heads_fit_a_small_gpu_and_compile_twice_for_all_lengths(tmp_path, monkeypatch):
    sources = []
    attention = torch.compile(flex.capped_attention(), backend=lowering(sources, monkeypatch), fullgraph=True)
    settings = *flex._factors(1 / 16, 50.0, META), flex._needs_small_tiles(META, 256)
    for queries, keys in [(256, 256), (512, 384), (1024, 2048)]:
        (call,) = flex.plan(slices.trimmed(0, range(queries), range(keys), -4096, 4096), queries, keys, META)
        q, k, v = (
            torch.empty(tokens, heads, 256, dtype=torch.bfloat16, device=META, requires_grad=True)
            for tokens, heads in [(queries, 8), (keys, 4), (keys, 4)]
        )
        results = attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), call.block_mask, *settings)
        torch.autograd.backward(results, [torch.empty_like(x) for x in results])
    assert len(sources) == 4  # Each way, for the first lengths and then for any.
    for index, source in enumerate(sources[2:]):
        assert shared_memory(source, tmp_path / f"kernel{index}.py") <= SHARED_MEMORY
