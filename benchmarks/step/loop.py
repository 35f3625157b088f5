"""What the contenders' training steps share. A step returns this rank's term of the mean loss."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from torch_5d.pipeline.expert_cost import expert_overhead, rates_of

ADAMW = {"lr": 1e-4, "weight_decay": 0.0, "fused": True}


def adamw(parameters):
    """A fused step takes one kind of tensor at a time."""
    kinds = {}
    for parameter in parameters:
        kinds.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return torch.optim.AdamW([{"params": group} for group in kinds.values()], **ADAMW)


class Masters:
    """Megatron's mixed precision, for layouts without FSDP2: 16-bit weights, and an optimizer on copies."""

    def __init__(self, parameters):
        self.pairs = [(weight, weight.detach().float()) for weight in parameters]
        self.optimizer = adamw(master for _, master in self.pairs)

    @torch.no_grad()
    def step(self):
        for weight, master in self.pairs:
            master.grad, weight.grad = weight.grad.float(), None
        self.optimizer.step()
        for weight, master in self.pairs:
            weight.copy_(master)

    def zero_grad(self):
        self.optimizer.zero_grad()


def optimizer_for(parameters):
    parameters = list(parameters)
    return (adamw if parameters[0].dtype == torch.float32 else Masters)(parameters)


def cast(model, case):
    """Only the weights: the rotary frequencies stay in fp32."""
    for weight in model.parameters():
        weight.data = weight.data.to(case.dtype)
    return model


def policy(case):
    return MixedPrecisionPolicy(case.dtype, torch.float32, cast_forward_inputs=False)


def compile_blocks(blocks, case):
    for block in blocks if case.compiled else ():
        block.compile()


def await_output(embedding, case):
    """A compiled block's backward fails if its input was a collective that had not ended."""
    if case.compiled and case.layout == "tp":
        embedding.register_forward_hook(lambda module, inputs, output: output.clone())


def targets_of(ids):
    return F.pad(ids[:, 1:], (0, 1), value=-100)


def mean_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def loss_function(case, loss=mean_loss):
    """Compiled under upstream's `loss_parallel`, it gives a wrong loss."""
    return torch.compile(loss) if case.compiled and case.layout != "tp" else loss


def fsdp_stage(model, case):
    """What makes an FSDP2 model that does not reshard after forward ZeRO-1 or 2."""

    def before(last):
        if case.zero < 3:
            model.set_reshard_after_backward(last)
            model.set_requires_gradient_sync(last or case.zero == 2)
        return contextlib.nullcontext()

    return before


def stepper(case, loss_of, optimizer, around=None, rows=None):
    """`loss_of(ids)` is a microbatch's mean loss, and `around(last)` the context of its passes."""
    micros = (case.rows(dist.get_rank()) if rows is None else rows).chunk(case.microbatches)

    def step():
        total = 0.0
        for ids in micros:
            with around(ids is micros[-1]) if around else contextlib.nullcontext():
                loss = loss_of(ids) / len(micros)
                loss.backward()
            total += float((loss.full_tensor() if isinstance(loss, DTensor) else loss).detach())
        optimizer.step()
        optimizer.zero_grad()
        return total / dist.get_world_size()

    return step


def causal_loss(model, case):
    loss = loss_function(case)
    return lambda ids: loss(model(ids).logits, targets_of(ids))


def balanced(case, stages):
    """Blocks for each stage of a straight or V-shaped pipeline. Experts count as they do in our own cut."""
    config, layers = case.config, case.config.num_hidden_layers
    h, moe = config.hidden_size, hasattr(config, "moe_intermediate_size")
    ffn = config.num_experts_per_tok * config.moe_intermediate_size if moe else config.intermediate_size
    block = 3 * ffn + 2 * h + 2 * config.num_key_value_heads * config.head_dim + case.length
    if moe:
        experts = config.moe_intermediate_size, config.num_experts_per_tok, config.num_experts
        block += expert_overhead(rates_of(True, case.dtype.itemsize), h, *experts) / h
    with_head = max(int((layers - config.vocab_size / block) / 2 + 0.5), 0)
    other = layers - with_head
    if stages == 2:
        return other, with_head
    last = max(with_head - (other + 1) // 2, 0)
    return with_head - last, (other + 1) // 2, other // 2, last
