"""The worst expert's load on real text, with the balancing bias and without.

    python -m benchmarks.balance docs/img/expert-load.svg

A small DeepSeek-V3 learns the bytes of Python's own documentation, in one process.
"""

import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, DeepseekV3Config

import torch_5d as t5

STEPS, ROWS, LENGTH, TAIL = 300, 64, 64, 50
CONFIG = {"vocab_size": 256, "hidden_size": 48, "num_hidden_layers": 2, "first_k_dense_replace": 0}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": None, "kv_lora_rank": 16}
CONFIG |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16, "moe_intermediate_size": 16}
CONFIG |= {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
RUNS = {"no bias": (0.0, "#c0392b"), "bias_rate=0.003": (0.003, "#1f6fb2")}


def train(bias_rate):
    """Each step's worst load over the mean, in any layer, and the last loss."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH, 1)
    plan = t5.Plan(routing=t5.Routing(nodes=4, max_nodes=2, bias_rate=bias_rate))
    model = t5.parallelize(AutoModelForCausalLM.from_config(DeepseekV3Config(**CONFIG)), t5.init_mesh(), plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    rate, worst = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS), []
    for _ in range(STEPS):
        loss = model.forward_backward({"input_ids": text[torch.randint(len(text), (ROWS,))]})
        worst.append(model.metrics["expert_imbalance"].item())
        for action in (optimizer.step, optimizer.zero_grad, rate.step):
            action()
    return worst, loss.item()


def picture(curves):
    def point(step, load):
        return 50 + 560 * step / STEPS, 290 - 85 * (load - 1)

    def text(x, y, words, colour="#333", anchor="middle"):
        return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" text-anchor="{anchor}">{words}</text>'

    parts = ['<rect width="640" height="335" fill="white"/>', text(330, 328, "step")]
    parts += [text(330, 18, "The worst expert's load over the mean")]
    parts += [text(point(step, 1)[0], 308, step) for step in range(0, STEPS + 1, 50)]
    for load in (1, 1.2, 2, 3, 4):
        y = point(0, load)[1]
        parts += [f'<path d="M50 {y:.0f}H610" stroke="#ddd"/>', text(42, y + 4, load, anchor="end")]
    for (name, (_, colour)), curve in zip(RUNS.items(), curves, strict=True):
        line = " ".join("{:.1f},{:.1f}".format(*point(step, load)) for step, load in enumerate(curve))
        parts += [f'<polyline points="{line}" fill="none" stroke="{colour}"/>']
        parts += [text(610, point(0, max(curve[-TAIL:]))[1] - 8, name, colour, "end")]
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 335" style="font:13px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    results = {name: train(rate) for name, (rate, _) in RUNS.items()}
    for name, (worst, loss) in results.items():
        tail = worst[-TAIL:]
        print(f"{name}: last steps {statistics.mean(tail):.2f} (at most {max(tail):.2f}), loss {loss:.2f}")
    if len(sys.argv) > 1:
        Path(sys.argv[1]).write_text(picture([worst for worst, _ in results.values()]))
