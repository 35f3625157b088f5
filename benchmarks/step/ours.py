"""torch-5d, and the two yardsticks that are no peers: the limit, and the loss alone."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_5d as t5
from benchmarks.step import loop
from benchmarks.step.cases import RANKS
from torch_5d import _parallelize  # noqa: F401  Imported before the ranks are forked, as the peers are.
from torch_5d.core.gradients import Accumulator, attach
from torch_5d.core.mesh import Axis
from torch_5d.tensor.loss import Head, Targets


def ours(case):
    mesh = {case.layout: RANKS} if case.data_ranks == 1 else {}
    plan = t5.Plan(
        zero=case.zero,
        ep=RANKS if case.layout == "ep" else 1,
        microbatches=case.microbatches,
        schedule="zb-v" if case.layout == "pp" else None,
        param_dtype=case.dtype,
        reduce_dtype=torch.float32 if case.zero else case.dtype,  # as in `loop.Masters`
        compile=case.compiled,
    )
    model = t5.parallelize(case.build(), t5.init_mesh(**mesh, device="cpu"), plan)
    optimizer, batch = loop.adamw(model.parameters()), {"input_ids": case.rows(dist.get_rank())}

    def step():
        loss = model.forward_backward(batch)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss) / RANKS

    return step


def limit(case):
    """Each rank trains the plain model on half the rows and half the optimizer's state, and sends nothing.

    One long row has no halves, so there each rank does all of it, and `limit_share` halves the time.
    """
    model = loop.cast(case.build(), case)
    loop.compile_blocks(model.model.layers, case)
    weights, own, counts = sorted(model.parameters(), key=lambda x: -x.numel()), [[], []], [0, 0]
    for weight in weights:
        own[lighter := counts.index(min(counts))].append(weight)
        counts[lighter] += weight.numel()
    whole = limit_share(case) < 1
    rows = case.ids() if whole else case.ids().chunk(RANKS)[dist.get_rank()]
    optimizer = loop.optimizer_for(weights if whole else own[dist.get_rank()])
    # A pipeline's microbatches keep their size, and each rank takes half of them.
    halved = case._replace(layout="tp") if case.layout == "pp" else case
    step = loop.stepper(halved, loop.causal_loss(model, case), optimizer, rows=rows)
    return lambda: (step(), model.zero_grad())[0]


def limit_share(case):
    return 1 / RANKS if case.length == case.tokens else 1.0


def loss_alone(case, fused):
    """The head and the loss on a rank's half of the work, as the peers make them or as we do."""
    config, tokens = case.config, case.tokens // RANKS // case.microbatches
    hidden = torch.randn(tokens, config.hidden_size, dtype=case.dtype, requires_grad=True)
    weight = (torch.randn(config.vocab_size, config.hidden_size) / 50).to(case.dtype).requires_grad_()
    targets = torch.randint(config.vocab_size, (tokens,))
    attach(weight, total := Accumulator(weight.shape, weight.shape, torch.float32, weight.device))
    head = Head(weight, None, Axis(dist.group.WORLD, 1, 0), [len(weight)])

    def step():
        for _ in range(case.microbatches):
            if fused:
                head.losses(hidden, Targets(targets), torch.ones(tokens))
            else:
                F.cross_entropy(F.linear(hidden, weight).float(), targets).backward()
        total.total = weight.grad = hidden.grad = None
        return 0.0

    return step
