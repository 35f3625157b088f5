"""A small Llama, whose real step shows what kernels that are timed one by one leave out."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_5d._parallelize import parallelize
from torch_5d.config.hardware import Hardware
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.core.mesh import init_mesh
from torch_5d.kernels.activation import gated
from torch_5d.kernels.norm import rms_norm
from torch_5d.kernels.rotary import rotary
from torch_5d.models.spec import ModelSpec
from torch_5d.plan import Plan
from torch_5d.planner.calibrate.microbenchmarks import Bench, BenchSizes
from torch_5d.planner.cost.estimate import Estimator
from torch_5d.planner.families import shape_of
from torch_5d.planner.layout import Workload
from torch_5d.planner.search.best_first import Search
from torch_5d.planner.search.pins import Pins

_SPEC = ModelSpec(embedding="embedding", blocks="blocks", head="head")


class _Block(nn.Module):
    def __init__(self, h: int, ffn: int, head: int) -> None:
        super().__init__()
        shapes = [(h, h)] * 4 + [(h, ffn), (h, ffn), (ffn, h)]
        self.head, self.layers = head, nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes)
        self.norms = nn.ModuleList(nn.RMSNorm(h) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        layers: Any = (*self.layers, *self.norms)
        *projections, out, gate, up, down, first, second = layers
        y, table = rms_norm(x, first.weight, 1e-6), x.new_full((1, x.size(1), self.head), 0.7)
        q, k, v = (layer(y).unflatten(2, (-1, self.head)).transpose(1, 2) for layer in projections)
        q, k = rotary(q, k, table, table)
        x = x + out(attend(q, k, v, Tokens(None, x.size(1))).transpose(1, 2).flatten(2))
        y = rms_norm(x, second.weight, 1e-6)
        return x + down(gated(gate(y), up(y)))


class _Llama(nn.Module):
    def __init__(self, sizes: BenchSizes) -> None:
        super().__init__()
        h = sizes.hidden
        self.embedding, self.head = nn.Embedding(sizes.ffn, h), nn.Linear(h, sizes.ffn, bias=False)
        self.blocks = nn.ModuleList(_Block(h, sizes.ffn, sizes.head) for _ in range(sizes.layers))

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class CalibrationModel:
    """Trains under ZeRO-1 on all ranks."""

    def __init__(self, bench: Bench) -> None:
        self.bench, mesh = bench, init_mesh(device=bench.device.type)
        with torch.device("meta"):
            empty = _Llama(bench.sizes)
        self.model = parallelize(empty, mesh, Plan(zero=1, param_dtype=bench.dtype), spec=_SPEC)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def _step(self) -> None:
        rows, length, _, vocabulary, *_ = self.bench.sizes
        self.model.forward_backward({"input_ids": torch.randint(vocabulary, (rows, length), device="cpu")})
        self.model.clip_grad_norm_(1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self) -> float:
        return self.bench.seconds(self._step)

    def predicted(self, hardware: Hardware) -> tuple[float, float]:
        """The seconds of its computation, and of its communication."""
        (rows, length, h, ffn, head, layers, _), ranks = self.bench.sizes, self.model.data_size
        config = {"model_type": "llama", "num_hidden_layers": layers, "hidden_size": h}
        config |= {"num_attention_heads": h // head, "intermediate_size": ffn, "vocab_size": ffn}
        job: dict[str, Any] = {"gpus": ranks, "seq_len": length, "global_batch": rows * ranks}
        work = Workload(shape=shape_of(config, "model"), hardware=hardware, param_dtype=hardware.dtype, **job)
        pins = Pins(
            pp=1, dp=ranks, cp=1, tp=1, ep=1, zero=1, schedule="1f1b", micro_batch=rows, recompute="none"
        )
        seconds = Estimator(work).step(Search(work, pins).leanest()).seconds()
        return sum(seconds) - seconds.dp, seconds.dp
