"""Step times that others measured and published, with their layouts. An empty cell was not published.

    megatron2021          Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters
                          Using Megatron-LM", 2021, Table 1
    korthikanti2022       Korthikanti et al., "Reducing Activation Recomputation in Large Transformer
                          Models", 2022, Table 5
    llama3                "The Llama 3 Herd of Models", 2024, Table 4
    zero-bubble           Qi et al., "Zero Bubble Pipeline Parallelism", 2023, Table 4
    megatron-readme-h100  the README of NVIDIA/Megatron-LM
    nemo-dgxc             the READMEs of NVIDIA/dgxc-benchmarking
    llm-foundry           the benchmarking README of mosaicml/llm-foundry
    ultrascale-playbook   the plot data of Hugging Face's "Ultra-Scale Playbook"

Where a source gives a rate, the step time is derived from it.
"""

import csv
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    source: str
    model: str
    config: dict
    job: dict  # the arguments of `planner.plan`, with all ten choices pinned
    seconds: float


def _run(row):
    def number(key, otherwise=None):
        return int(row[key] or otherwise)

    family = "llama" if row["gated"] == "yes" else "gpt2" if row["heads"] == row["kv_heads"] else "nemotron"
    config = {
        "model_type": family,
        "num_hidden_layers": number("layers"),
        "hidden_size": number("hidden"),
        "num_attention_heads": number("heads"),
        "num_key_value_heads": number("kv_heads"),
        "n_inner" if family == "gpt2" else "intermediate_size": number("ffn"),
        "vocab_size": number("vocab", 51200),
        "max_position_embeddings": number("seq"),
    }
    # What was not published gets the same plain value in every run.
    schedule = row["schedule"] or "1f1b"
    job = {key: number(key) for key in ("gpus", "global_batch", "pp", "dp", "cp", "tp")} | {
        "gpu": row["gpu"],
        "seq_len": number("seq"),
        "ep": 1,
        "zero": number("zero", 1),
        "schedule": schedule,
        "chunks": number("chunks", 2 if schedule == "interleaved" else 1),
        "micro_batch": number("micro_batch", 1),
        "recompute": row["recompute"] or "none",
    }
    return Run(row["source"], row["model"], config, job, float(row["step_seconds"]))


with open(Path(__file__).with_suffix(".csv"), encoding="utf-8", newline="") as file:
    RUNS = [_run(row) for row in csv.DictReader(file)]
