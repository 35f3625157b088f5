"""Times a training step, and says where its time goes."""

import gc
import statistics
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_5d as t5
from torch_5d.config.hardware import presets

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_LLAMAS = {
    "1b": (16, 2048, 8192, 32, 128256),
    "70b": (80, 8192, 28672, 64, 128256),
    "small": (4, 64, 128, 8, 256),
}
_ALONE = dict.fromkeys(("pp", "cp", "tp", "ep", "micro_batch", "chunks"), 1)
_ALONE |= {"zero": 3, "schedule": "1f1b", "recompute": "none"}


def llama(name, options):
    sizes = dict(zip(_KEYS, _LLAMAS["small" if options.small else name], strict=True))
    shared = {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 8192}
    return sizes | shared | {"tie_word_embeddings": name == "1b"}


def built(config, device, **options):
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, use_cache=False), **options)


def gpu(options):
    """The planner's name for it. A CPU, and a GPU that it does not know, count as an H100."""
    name = torch.cuda.get_device_name().lower() if options.device == "cuda" else ""
    return next((preset for preset in presets() if preset in name), "h100")


def has_aims(options):
    """They are set for an H100."""
    return options.device == "cuda" and not options.small and "H100" in torch.cuda.get_device_name()


def planned(config, options, gpus, rows, length, **pins):
    job = {"gpus": gpus, "gpu": gpu(options), "seq_len": length, "global_batch": rows * pins["dp"]}
    return t5.planner.plan(config, **job, **_ALONE | pins).layouts[0]


def seconds(function, device):
    began = time.perf_counter()
    function()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def ours(config, options, mesh, plan):
    model = t5.parallelize(built(config, "meta").train(), t5.init_mesh(**mesh, device=options.device), plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(batch):
        loss = model.forward_backward(batch)
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _profile(function, options, name):
    with torch.profiler.profile() as profile:
        seconds(function, options.device)
    profile.export_chrome_trace(str(options.out / f"{name}.json.gz"))
    events = [e for e in profile.key_averages() if e.device_type.name == options.device.upper()]
    events = [e for e in events if not e.is_user_annotation]
    times = {e.key: (e.self_device_time_total or e.self_cpu_time_total) / 1000 for e in events}
    longest = sorted(times, key=times.get, reverse=True)[:12]
    return {
        "all_ms": round(sum(times.values()), 1),
        "ms": [[key[:60], round(times[key], 1)] for key in longest],
    }


def measured(make, batches, options, profile=None):
    """`make()` gives the step. Two batches warm it up. `profile` names a trace of one more step."""
    cuda = options.device == "cuda"
    gc.collect()
    if cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    left = torch.cuda.memory_allocated()  # by earlier checks
    step, losses = make(), []
    each = [seconds(lambda x=x: losses.append(step(x)), options.device) for x in batches][2:]
    found = {
        "seconds": [min(each), statistics.median(each), max(each)],
        "mean_s": statistics.mean(each),
        "memory_gib": (torch.cuda.max_memory_allocated() - left) / 2**30 if cuda else 0.0,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30 if cuda else 0.0,
        "loss": float(losses[-1]),
    }
    return found | ({"profile": _profile(lambda: step(batches[-1]), options, profile)} if profile else {})
