"""DeepSpeed's ZeRO and pipeline, on its CPU accelerator."""

import logging
import os

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.step import loop
from benchmarks.step.cases import RANKS

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
from deepspeed.pipe import PipelineModule, TiedLayerSpec

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
_BUCKET = 5_000_000  # numbers. The default of 500 million is slower here, and takes 2 GB.


def contenders(case):
    return (
        {"DeepSpeed": zero}
        if "zero" in case.layout
        else {"DeepSpeed": pipeline}
        if case.layout == "pp"
        else {}
    )


def _engine(case, model):
    stage = {"stage": case.zero, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET}
    if case.zero == 3:  # Or it would keep a model this small whole, which is ZeRO-2.
        stage |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": _BUCKET}
    config = {
        "train_micro_batch_size_per_gpu": len(case.rows(0)) // case.microbatches,
        "gradient_accumulation_steps": case.microbatches,
        "zero_optimization": stage,
        "bf16": {"enabled": case.dtype == torch.bfloat16},
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32" if case.zero else None},
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
    }
    rotary = {m: m.inv_freq for m in model.modules() if hasattr(m, "inv_freq")}
    engine, *_ = deepspeed.initialize(model=model, optimizer=loop.adamw(model.parameters()), config=config)
    for module, frequencies in rotary.items():  # It casts buffers too.
        module.inv_freq = frequencies
    return engine


def zero(case):
    deepspeed.init_distributed("gloo")
    model = case.build()
    loop.compile_blocks(model.model.layers, case)
    engine, micros = _engine(case, model), case.rows(dist.get_rank()).chunk(case.microbatches)
    loss_of = loop.causal_loss(engine, case)

    def step():
        total = 0.0
        for ids in micros:
            engine.backward(loss := loss_of(ids))
            engine.step()
            total += float(loss.detach())
        return total / len(micros) / RANKS

    return step


class _Block(nn.Module):
    def __init__(self, block, tables):
        super().__init__()
        self.block, self.tables = block, tables

    def forward(self, x):
        return self.block(x, position_embeddings=self.tables)


class _Cut(PipelineModule):
    """Takes the same balanced cut as the pipeline by hand."""

    def __init__(self, layers, first, **options):
        self.parts = [0, first, len(layers)]
        super().__init__(layers, **options)

    def _partition_layers(self, method):
        self._set_bounds(*self.parts[self.stage_id : self.stage_id + 2])


def pipeline(case):
    deepspeed.init_distributed("gloo")
    model, ids = case.build(), case.ids()
    inner = model.model
    loop.compile_blocks(inner.layers, case)
    tables = inner.rotary_emb(torch.empty(0, dtype=case.dtype), torch.arange(case.length)[None])
    ends = [inner.embed_tokens, model.lm_head]
    if model.config.tie_word_embeddings:
        ends = [TiedLayerSpec("table", nn.Identity) for _ in ends]
        for spec, module in zip(ends, (inner.embed_tokens, model.lm_head), strict=True):
            spec.build = lambda module=module: module
    layers = [ends[0], *(_Block(block, tables) for block in inner.layers), inner.norm, ends[1]]
    cut = _Cut(layers, 1 + loop.balanced(case, 2)[0], num_stages=RANKS, loss_fn=loop.loss_function(case))
    engine, micros = _engine(case, cut), [(x, loop.targets_of(x)) for x in ids.chunk(case.microbatches)]
    return lambda: float(engine.train_batch(iter(micros))) / RANKS
