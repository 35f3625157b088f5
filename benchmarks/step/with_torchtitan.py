"""torchtitan 0.2.2: its own models, parallelised by its own functions, with the same weights.

Its trainer is left out, whose logging and data loading would only add time. Its cp does not run on a CPU.
"""

import logging
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import loss_parallel

from benchmarks.step import loop
from benchmarks.step.cases import RANKS
from torch_5d.titan import release

release.binding()  # Lets it be imported without triton, and run on a CPU.
from torchtitan.config import JobConfig  # noqa: E402
from torchtitan.distributed import ParallelDims  # noqa: E402
from torchtitan.distributed.pipeline_parallel import pipeline_llm  # noqa: E402
from torchtitan.models import llama3, moe, qwen3  # noqa: E402
from torchtitan.models.llama3.model.args import RoPEScalingArgs  # noqa: E402

logging.getLogger().setLevel(logging.ERROR)


def contenders(case):
    """It ties weights neither across stages, nor in a way that FSDP2 takes in torch 2.13."""
    if case.layout == "cp" or case.config.tie_word_embeddings:
        return {}
    return {"torchtitan": pipeline if case.layout == "pp" else plain}


def _grouped(w1, w2, w3, x, counts):
    product = partial(F.grouped_mm, offs=counts.cumsum(0, dtype=torch.int32))
    return product(F.silu(product(x, w1.mT)) * product(x, w3.mT), w2.mT)


def _experts_on_cpu():
    """Its grouped matmuls in the case's own precision, and what a CPU lacks of its kernels."""
    moe.moe._run_experts_grouped_mm, histc = _grouped, torch.histc
    moe.kernels.fill_indices_wrapper = moe.kernels.fill_indices_cpu
    torch.histc = lambda x, **options: histc(x.float(), **options).to(x.dtype)


def _model(case):
    """The model, its arguments, and the function that parallelises it."""
    config, weights = case.config, case.build().state_dict()
    sizes = {"dim": config.hidden_size, "n_layers": config.num_hidden_layers, "vocab_size": config.vocab_size}
    sizes |= {"n_heads": config.num_attention_heads, "n_kv_heads": config.num_key_value_heads}
    sizes |= {"norm_eps": config.rms_norm_eps, "rope_theta": config.rope_parameters["rope_theta"]}
    sizes |= {"max_seq_len": case.length}
    if case.model == "moe":
        _experts_on_cpu()
        routing = {"score_func": "softmax", "route_norm": True, "score_before_experts": False}
        experts = moe.MoEArgs(config.num_experts, 0, top_k=config.num_experts_per_tok, **routing)
        experts.load_balance_coeff = None
        sizes |= {"moe_enabled": True, "moe_inter_dim": config.moe_intermediate_size, "moe_args": experts}
        args = qwen3.Qwen3ModelArgs(head_dim=config.head_dim, hidden_dim=config.intermediate_size, **sizes)
        spec = qwen3.get_train_spec()
    else:
        width = {"multiple_of": config.intermediate_size, "ffn_dim_multiplier": 0.1}  # It rounds up.
        args = llama3.TransformerModelArgs(rope_scaling_args=RoPEScalingArgs(1.0), **width, **sizes)
        spec = llama3.get_train_spec()
    stacked = {name: weights.pop(name) for name in list(weights) if ".experts." in name}
    state = spec.state_dict_adapter(args, None).from_hf(weights)
    for name, x in stacked.items():
        parts = (
            {"w2": x} if name.endswith("down_proj") else dict(zip(("w1", "w3"), x.chunk(2, 1), strict=True))
        )
        state |= {f"layers.{name.split('.')[2]}.moe.experts.{key}": part for key, part in parts.items()}
    model = spec.model_cls(args)
    model.load_state_dict(state)
    return model if case.zero else loop.cast(model, case), args, spec.parallelize_fn


def _settings(case):
    job, sizes = JobConfig(), dict.fromkeys(("dp_replicate", "dp_shard", "cp", "tp", "pp", "ep", "etp"), 1)
    sizes |= {"dp_shard": case.data_ranks} | ({} if "zero" in case.layout else {case.layout: RANKS})
    job.training.seq_len, job.training.local_batch_size = case.length, len(case.rows(0))
    job.training.mixed_precision_param = str(case.dtype).removeprefix("torch.")
    job.activation_checkpoint.mode, job.compile.enable = "none", case.compiled
    job.parallelism.fsdp_reshard_after_forward = "default" if case.zero == 3 else "never"
    return job, ParallelDims(**sizes, world_size=RANKS)


def plain(case):
    (model, _, parallelize), (job, dims), loss = _model(case), _settings(case), loop.loss_function(case)
    parallelize(model, dims, job)
    loop.await_output(model.tok_embeddings, case)
    if case.compiled and case.dtype == torch.float32:  # torch compiles grouped matmuls only in bf16.
        moe.moe._run_experts_grouped_mm = torch.compiler.disable(_grouped)
    for module in model.modules():
        if isinstance(module, FSDPModule):  # Or it picks a reduction that gloo refuses.
            module.set_force_sum_reduction_for_comms(True)
    around = loop.fsdp_stage(model, case) if case.zero else lambda _: loss_parallel()
    optimizer = loop.optimizer_for(model.parameters())
    return loop.stepper(case, lambda ids: loss(model(ids), loop.targets_of(ids)), optimizer, around)


def pipeline(case):
    (model, args, parallelize), (job, dims), ids = _model(case), _settings(case), case.ids()
    names, layers = (f"layers.{i}" for i in range(args.n_layers)), loop.balanced(case, 4)
    stages = [[next(names) for _ in range(count)] for count in layers]
    stages[0], stages[-1] = ["tok_embeddings", *stages[0]], [*stages[-1], "norm", "output"]
    job.parallelism.module_fqns_per_model_part, job.parallelism.pipeline_parallel_degree = stages, RANKS
    job.parallelism.pipeline_parallel_schedule = "ZBVZeroBubble"
    job.parallelism.pipeline_parallel_microbatch_size = len(ids) // case.microbatches
    schedule, parts, *_ = pipeline_llm(
        model, dims, job, torch.device("cpu"), args, parallelize, loop.loss_function(case)
    )
    optimizer = loop.optimizer_for(weight for part in parts for weight in part.parameters())

    def step():
        losses, ends = [], dist.get_rank() == 0
        schedule.step(
            *[ids] * ends, target=loop.targets_of(ids) if ends else None, losses=losses, return_outputs=False
        )
        optimizer.step()
        optimizer.zero_grad()
        return sum(float(loss.detach()) for loss in losses) / case.microbatches

    return step
