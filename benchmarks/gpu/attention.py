"""Attention against a dense mask in fp64, with real masks and head sizes, on any number of ranks."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.compare import ALLOWED, worst_error
from benchmarks.gpu.models import document_positions
from tests.context import reference
from torch_5d.context.attention import attend
from torch_5d.context.costs import TokenCosts
from torch_5d.context.tokens import Tokens
from torch_5d.core import activation_checkpointing
from torch_5d.kernels.attention import cudnn


class _Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if op.namespace == "aten" and "attention" in name and "backward" not in name:
            self.names.add(name)
        return op(*args, **kwargs or {})


def _answers(length):
    """Two rows of a prompt and four answers, all of odd lengths."""
    rows = []
    for prompt in (length // 2 + 1, length // 4 - 1):
        lengths = [(length - prompt) // 4 + more for more in (-1, 0, 1)]
        rows.append([(-1, prompt), *((prompt - 1, n) for n in (*lengths, length - prompt - sum(lengths)))])
    return reference.tree(*rows)


def masks(length):
    """By name. A window of one is left out: its dq is zero, so no error can be relative to it."""
    found = {name: mask for name, mask in reference.features(length).items() if name != "window of one"}
    starts = document_positions(2, length, length / 10, torch.Generator().manual_seed(0)) == 0
    return found | {
        "many documents": {"documents": starts.cumsum(1)},
        "answers to prompts": {"parents": _answers(length)},
        "answers and a window": {"parents": _answers(length), "window": length // 4},
        "short window": {"window": min(128, length // 4)},
        "cap, documents and a window": {"softcap": 2.0, "documents": starts.cumsum(1), "window": length // 8},
    }


def _poison(device):
    """Leaves NaN in the allocator's free blocks, where it shows in any result that is left unwritten."""
    if device == "cuda":
        torch.cuda.empty_cache()
        [torch.full((size,), torch.nan, device=device) for size in [2**26] + [2**17] * 64]


def compare(device, length, mask, sizes=(128, 128), dtype=torch.bfloat16, taped=False, needs="", **layout):
    """Under a tape we call the backward kernels, and not autograd. `needs` is in each kernel's name."""
    options, group = dict(masks(length)[mask]), dist.group.WORLD if dist.get_world_size() > 1 else None
    hidden = {key: options.pop(key) for key in reference.DESCRIBED if key in options}
    sinks = [options.pop("sinks").to(device, dtype)] if "sinks" in options else []
    *qkv, grad = (x.to(device) for x in reference.inputs(length, size=sizes[0], v_size=sizes[1], dtype=dtype))
    tokens = Tokens(group, length, **hidden, costs=TokenCosts(0), **layout)
    with torch.device(device):
        exact = reference.exact(
            [*qkv, *sinks, grad], **{k: x.to(device) for k, x in hidden.items()}, **options
        )
    exact[:4] = [reference.local(x, tokens) for x in exact[:4]]
    *shares, grad = (reference.local(x, tokens, fill=3.0) for x in (*qkv, grad))

    def ours(q, k, v, sinks=None):
        with activation_checkpointing.using_saved(activation_checkpointing.SavedResults() if taped else None):
            return attend(q, k, v, tokens, sinks=sinks, **options)

    _poison(device)
    kernels = _Kernels()
    with (
        contextlib.nullcontext() if "softcap" in options else kernels
    ):  # FlexAttention compiles under no mode.
        found = reference.with_gradients(ours, *shares, *sinks, grad)
    if sinks and group:
        dist.all_reduce(found[4])
    pairs = dict(zip(("out", "dq", "dk", "dv", "dsinks"), zip(found, exact, strict=True), strict=False))
    error = worst_error(pairs, ALLOWED[dtype])
    if needs == "cudnn" and not cudnn.is_preferred(shares[0], sizes[1]):
        needs = "flash"
    if device == "cuda" and not all(needs in name for name in kernels.names):
        raise AssertionError(f"It ran on {sorted(kernels.names)}, and should on {needs} alone.")
    return {"error": error, "kernels": sorted(kernels.names)}


def checks(options):
    n, found = 32 if options.small else 2048, {}

    def add(mask, sizes=(128, 128), tapes=(False, True), length=n, **more):
        for taped in tapes:
            name = f"{mask}, {length} tokens, heads of {sizes[0]}/{sizes[1]}" + ", taped" * taped
            name += f", {more['dtype']}" if "dtype" in more else ""
            found[name] = partial(compare, options.device, length, mask, sizes, taped=taped, **more)

    for sizes in ((128, 128), (64, 64), (256, 256), (192, 128), (20, 20)):
        add("many documents", sizes, needs="flash")
    for mask in ("short window", "window both ways", "left and right padding", "packed", "sinks"):
        add(mask, needs="flash")
    for mask in ("answers to prompts", "answers and a window", "tree", "tree, window and spans", "spans"):
        add(mask, needs="flash")
    add("chunks after padding", needs="flash")
    for sizes in ((128, 128), (64, 64), (192, 128)):
        add("causal", sizes, [True], needs="cudnn")
    add("many documents", tapes=[False], length=4 * n - 3, needs="flash")
    for mask in (
        "causal",
        "bidirectional",
        "packed, bidirectional",
        "ids that return",
        "holes",
        "all padding",
    ):
        add(mask, length=n // 2 + 1)
    for mask in ("causal", "many documents", "short window", "tree, window and spans"):
        add(mask, (64, 64), [False], dtype=torch.float32)
    # Last, since each compiles. The second length makes its shapes dynamic.
    add("cap, documents and a window")
    add("cap, documents and a window", tapes=[False], length=n + 5)
    add("cap", (256, 256), [False])
    add("tree, chunks and cap", tapes=[False])
    add("all", tapes=[False])
    return found
