"""The bytes that one of two ranks sends in a step, by the textbook formulas."""

import torch

from benchmarks.step.cases import RANKS


def bytes_sent(case):
    config, width, m = case.config, case.dtype.itemsize, case.microbatches
    away, layers, state = (
        (RANKS - 1) / RANKS,
        config.num_hidden_layers,
        case.tokens * config.hidden_size * width,
    )
    if case.layout == "tp":  # The embedding and the head together send as much as half a layer.
        return 8 * state * away * (layers + 0.5)
    if case.layout == "pp":  # A V has two boundaries between the ranks.
        return 2 * state
    with torch.device("meta"):
        weights = dict(case.build().named_parameters())
    sharded = sum(
        x.numel() for name, x in weights.items() if not (case.layout == "ep" and ".experts." in name)
    )
    gathers, reductions = {1: (1, 1), 2: (1, m), 3: (2 * m, m)}[case.zero]
    sent = sharded * away * (gathers * width + reductions * 4)
    if case.layout == "cp":  # Keys and values forward, and again backward with their gradients.
        sent += 3 * layers * case.tokens * away * 2 * config.num_key_value_heads * config.head_dim * width
    if case.layout == "ep":  # A copy for each chosen expert, there and back, in both passes.
        sent += 4 * layers * state / RANKS * config.num_experts_per_tok * away
    return sent
