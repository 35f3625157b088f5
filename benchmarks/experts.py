"""Expert parallelism on two ranks, against transformers' and torchtitan's.

    torchrun --nproc-per-node 2 -m benchmarks.experts layer
    torchrun --nproc-per-node 2 -m benchmarks.experts granite
    torchrun --nproc-per-node 2 -m benchmarks.experts stages --precision bf16

`layer` times forward and backward of one layer, and needs `pip install --no-deps torchtitan==0.2.2`.
`granite` downloads a real model, and compares its loss at ep=2 with plain transformers'.
`stages` times the pipeline of `make bench`'s MoE case with the cut that `parallelize` makes, and with others.
"""

import argparse
import copy
import importlib.util
import sys
import types
from functools import partial
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, MixtralConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import torch_5d as t5
from benchmarks.step.cases import DTYPES, Case
from benchmarks.timing import against, race, show, start

HIDDEN, WIDTH, EXPERTS, TOP_K, TOKENS = 896, 256, 64, 8, 1024  # DeepSeek-V3's widths over 8


def transformers_layer(block, mesh, implementation):
    block.experts.config._experts_implementation = implementation
    plan = {f"experts.{name}": "grouped_gemm" for name in ("gate_up_proj", "down_proj")}
    return apply_expert_parallelism(block, mesh["dp"], mesh["tp"], plan | {"experts": "ep_dispatch_experts"})


def torchtitan_modules():
    """Only the two that we need. The package's own start, and triton, are for GPUs."""
    found = importlib.util.find_spec("torchtitan")
    if found is None:
        sys.exit("This benchmark needs `pip install --no-deps torchtitan==0.2.2`.")
    sys.modules["torchtitan"] = types.ModuleType("torchtitan")
    sys.modules["torchtitan"].__path__ = found.submodule_search_locations
    for name in ("triton", "triton.language", "torchtitan.models.utils"):
        sys.modules[name] = mock.MagicMock()
    from torchtitan.distributed import expert_parallel
    from torchtitan.models import moe

    del sys.modules["triton"], sys.modules["triton.language"]
    moe.kernels.fill_indices_wrapper = moe.kernels.fill_indices_cpu
    return moe, expert_parallel


def torchtitan_layer(block, mesh):
    moe, expert_parallel = torchtitan_modules()
    # Its grouped matmul casts to bf16, which is another result and ten times slower on this CPU.
    options = {
        "score_func": "softmax",
        "route_norm": True,
        "score_before_experts": False,
        "use_grouped_mm": False,
    }
    layer = moe.MoE(moe.MoEArgs(EXPERTS, 0, top_k=TOP_K, load_balance_coeff=None, **options), HIDDEN, WIDTH)
    gate, up = (nn.Parameter(x.detach().contiguous()) for x in block.experts.gate_up_proj.chunk(2, 1))
    layer.experts.w1, layer.experts.w3, layer.experts.w2 = gate, up, block.experts.down_proj
    layer.router.gate.weight = block.gate.weight
    parallelize_module(layer.experts, mesh["dp"], expert_parallel.ExpertParallel())

    def grouped(w1, w2, w3, x, counts):
        """So it gets the same three grouped matmuls in fp32, which beat its loop over experts."""
        product = partial(torch.nn.functional.grouped_mm, offs=counts.cumsum(0, dtype=torch.int32))
        return product(torch.nn.functional.silu(product(x, w1.mT)) * product(x, w3.mT), w2.mT)

    moe.moe._run_experts_for_loop = grouped
    histc = torch.histc
    torch.histc = lambda x, **options: histc(x.float(), **options).to(x.dtype)  # The CPU's takes no integers.
    return layer


def layer(rounds):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_local_experts": EXPERTS}
    block, mesh = MixtralSparseMoeBlock(MixtralConfig(num_experts_per_tok=TOP_K, **sizes)), t5.init_mesh()
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.03)
    torch.manual_seed(dist.get_rank())
    x = torch.randn(1, TOKENS, HIDDEN, requires_grad=True)

    def step(module):
        loss = module(x).square().mean()
        loss.backward()
        return loss.detach()

    layers = {
        "ours": parallelize_module(copy.deepcopy(block), mesh["dp"], {"experts": t5.ExpertParallel()}),
        "transformers": transformers_layer(copy.deepcopy(block), mesh, "grouped_mm"),
        "torchtitan": torchtitan_layer(copy.deepcopy(block), mesh),
    }
    times = race(
        {name: (module.parameters, partial(step, module)) for name, module in layers.items()}, rounds
    )
    show("| peer | peer, s | ours, s | speed-up (range) |\n|" + " --- |" * 4)
    for peer in list(layers)[1:]:
        show(f"| {peer} | {against(times, peer)} |")


def granite(name="ibm-granite/granite-3.1-1b-a400m-instruct"):
    ids = AutoTokenizer.from_pretrained(name)(topics["types"][:4000], return_tensors="pt").input_ids
    ids = ids[0, :256].view(2, 128)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
    model = t5.parallelize(model, t5.init_mesh(), t5.Plan(ep=2), weights=name)
    show(f"ep=2: {model.evaluate({'input_ids': ids.chunk(2)[model.data_rank]}):.6f}")
    if dist.get_rank() == 0:
        with torch.no_grad():
            plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            show(f"plain transformers: {plain(ids, labels=ids).loss:.6f}")
    dist.barrier()


def stages(precision, tokens, rounds):
    case, mesh = Case("moe", "pp", tokens, precision), t5.init_mesh(pp=2, device="cpu")
    batch = {"input_ids": case.ids()}

    def pipeline(layers):
        settings = {"schedule": "zb-v", "microbatches": case.microbatches, "param_dtype": case.dtype}
        return t5.parallelize(case.build(), mesh, t5.Plan(stage_layers=layers, **settings))

    models = {"ours": pipeline(None)}
    chosen = models["ours"].plan.stage_layers
    models |= {cut: pipeline(cut) for cut in ((1, 1, 2, 0), (1, 1, 1, 1)) if cut != chosen}
    times = race(
        {name: (m.parameters, partial(m.forward_backward, batch)) for name, m in models.items()}, rounds
    )
    show(f"parallelize cuts {chosen}\n| other cut | its s | ours, s | speed-up (range) |\n|" + " --- |" * 4)
    for cut in list(models)[1:]:
        show(f"| {cut} | {against(times, cut)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["layer", "granite", "stages"])
    parser.add_argument("--precision", choices=list(DTYPES), default="fp32", help="for stages")
    parser.add_argument("--tokens", type=int, default=8192, help="for stages")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    start()
    if args.what == "stages":
        stages(args.precision, args.tokens, args.rounds)
    else:
        layer(args.rounds) if args.what == "layer" else granite()
    dist.destroy_process_group()
