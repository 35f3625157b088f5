"""Context-parallel attention, forward and backward: what it computes, sends and holds, and how fast it is.

python benchmarks/attention.py [--only pairs|counts|short|long] [--lengths 8192 ...]
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import sys
import tempfile
import time
import weakref
from itertools import pairwise
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_5d.context import ring_attention, shard, zigzag
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.core import activation_checkpointing, compat

ROUNDS = {8192: 9, 16384: 5, 32768: 3}
DOCUMENTS = (9, 17, 12, 6, 20, 11, 15, 10)  # Percent of the row.

LENGTH = 8192
BATCHES = {  # The mean length of a document, and the window.
    "documents of 800": (800, None),
    "documents of 300": (300, None),
    "a window of 1,024": (None, 1024),
    "a window of 128": (None, 128),
}
BLOCK = 128  # A GPU's kernel takes at most this many queries and keys at a time, and skips hidden blocks.


class Meter(TorchDispatchMode):
    """Counts what reaches torch: pairs of query and key in kernels, bytes sent, and bytes allocated.

    A tile under a mask in memory counts whole. Under a GPU kernel's own triangle or window, `pairs` has
    those that it shows, and `blocked` the whole blocks that hold them.
    """

    def __init__(self):
        super().__init__()
        self.pairs = self.blocked = self.sent = self.peak = self.largest = self.allocations = self._held = 0
        self.events, self.kernels = [], []
        self._live = weakref.WeakSet()
        self._integers = weakref.WeakKeyDictionary()  # What the host has copied to the meta device.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            if func.__name__.startswith("send"):
                self.sent += sum(x.nbytes for x in args[0])
                self.events.append("send")
            if any(x.is_meta for x in tree_leaves(args) if isinstance(x, torch.Tensor)):
                work = compat.finished_work()
                return (args[0], work) if len(func._schema.returns) == 2 else work
        elif func.namespace == "aten" and "attention" in func.__name__:
            names = (argument.name for argument in func._schema.arguments)
            self._count_kernel(func.__name__, dict(zip(names, args, strict=False)) | (kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func is compat.COPY_TO and result.is_meta and result.dtype == torch.int32:
            self._integers[result.untyped_storage()] = args[0].flatten().tolist()
        given = {x.untyped_storage() for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.untyped_storage() not in given:
                self._allocate(x.untyped_storage())
        return result

    def _count_kernel(self, name, call):
        q, k = call["query"], call["key"]
        if q.ndim == 3:
            kind, window = "varlen", (call["window_size_left"], call["window_size_right"])
            edges = (self._read(call[f"cum_seq_{x}"]) for x in "qk")
            sequences = list(zip(*([b - a for a, b in pairwise(x)] for x in edges), strict=True))
        else:
            kind, window = name.split("_")[4], (-1, 0 if call.get("is_causal") and not q.is_cpu else -1)
            sequences = [(q.shape[2], k.shape[2])] * len(q)
        for queries, keys in sequences:
            pairs, blocked = pairs_in(queries, keys, *window)
            self.pairs, self.blocked = self.pairs + pairs, self.blocked + blocked
        self.events.append("kernel")
        self.kernels.append(kind)

    def _read(self, x):
        return self._integers[x.untyped_storage()][x.storage_offset() :][: len(x)]

    def _allocate(self, storage):
        if storage not in self._live:
            self._live.add(storage)
            weakref.finalize(storage, self._free, storage.nbytes())
            self._held += storage.nbytes()
            self.allocations += 1
            self.peak, self.largest = max(self.peak, self._held), max(self.largest, storage.nbytes())

    def _free(self, size):
        self._held -= size


@functools.cache
def pairs_in(queries, keys, left, right):
    """Those that a window from the bottom right corner shows, and those in the blocks that hold them."""
    centres = range(keys - queries, keys)
    first = [max(i - left, 0) if left >= 0 else 0 for i in centres]
    end = [min(i + right + 1, keys) if right >= 0 else keys for i in centres]
    strips = [(first[i], end[min(i + BLOCK, queries) - 1]) for i in range(0, queries, BLOCK)]
    blocks = sum(-(-b // BLOCK) - a // BLOCK for a, b in strips if b > a)
    return sum(max(b - a, 0) for a, b in zip(first, end, strict=True)), blocks * BLOCK**2


@contextlib.contextmanager
def fake_group(size, rank):
    with mock.patch.dict(dist.Backend.backend_capability) as devices:
        devices["fake"] = [*devices["fake"], "meta"]
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def inputs(length, heads, kv_heads, size=64, batch=1, **kind):
    """q, k, v and the output's gradient, laid out as a model has them."""
    counts = (heads, kv_heads, kv_heads, heads)
    return [torch.randn(batch, length, n, size, **kind).transpose(1, 2) for n in counts]


def both_passes(function, q, k, v, grad):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def count(size, rank, tensors, **options):
    """The meter of one rank's two passes, with peers that are not there."""
    with fake_group(size, rank) as group, Meter() as meter:
        both_passes(lambda q, k, v: ring_attention(q, k, v, group=group, **options), *tensors)
    return meter


def ring_formula(size, k, v):
    """Bytes: size - 1 blocks forward, and in backward those again and their gradients."""
    return 3 * (size - 1) * (k.nbytes + v.nbytes)


def documents_of(mean):
    """One row of ids. Lengths are drawn from an exponential distribution, and the last is cut."""
    draws, ids = random.Random(0), []
    while len(ids) < LENGTH:
        ids += [len(ids)] * (1 + int(draws.expovariate(1 / mean)))
    return torch.tensor([ids[:LENGTH]])


def needed_pairs(name):
    mean, window = BATCHES[name]
    places = torch.arange(LENGTH) - (documents_of(mean)[0] if mean else 0)
    return int((places + 1).clamp(max=window or LENGTH).sum())


def count_batch(name, size, *, recompute=False, **layout):
    """Each rank's meter for one layer on the CUDA path. With no name, the row is one document."""
    mean, window = BATCHES.get(name, (None, None))
    tensors, meters = inputs(LENGTH // size, 32, 8, 128, dtype=torch.bfloat16, device="meta"), []
    for rank in range(size):
        with fake_group(size, rank) as group, Meter() as meter:
            tokens = Tokens(group, LENGTH, documents=mean and documents_of(mean), **layout)
            layer, tape = functools.partial(attend, tokens=tokens, window=window), None
            if recompute:
                with (
                    torch.no_grad(),
                    activation_checkpointing.using_saved(tape := activation_checkpointing.SavedResults()),
                ):
                    layer(*tensors[:3])
            with activation_checkpointing.using_saved(tape):
                both_passes(layer, *tensors)
        meters.append(meter)
    return meters


def pairs():
    print(f"Counted on meta tensors: one layer of the CUDA path, {LENGTH} tokens, forward and backward")
    print(f"{'batch':18} cp  kernels        most calls a rank  pairs/needed  in whole blocks of {BLOCK}")
    for name in BATCHES:
        for size in (1, 2, 4, 8):
            meters, needed = count_batch(name, size), 2 * needed_pairs(name)
            kernels = ", ".join(sorted({kernel for m in meters for kernel in m.kernels}))
            calls = max(len(m.kernels) for m in meters)
            shown, blocked = sum(m.pairs for m in meters) / needed, sum(m.blocked for m in meters) / needed
            print(f"{name:18} {size:2}  {kernels:14} {calls:17} {shown:13.2f} {blocked:23.2f}")


def counts():
    print("Counted on meta tensors and a fake group: causal, bf16, 32 heads and 8 KV heads of 128")
    print("local length  cp  most/least work  most bytes/formula  mean bytes/formula  peak MiB")
    for local in (4096, 40960):
        for size in (2, 4, 8):
            tensors = inputs(local, 32, 8, 128, dtype=torch.bfloat16, device="meta")
            meters = [count(size, rank, tensors) for rank in range(size)]
            work = [m.pairs for m in meters]
            sent = [m.sent / ring_formula(size, *tensors[1:3]) for m in meters]
            print(
                f"{local:12} {size:3} {max(work) / min(work):16.3f} {max(sent):19.3f} "
                f"{statistics.mean(sent):19.3f} {max(m.peak for m in meters) / 2**20:9.1f}"
            )


def race(title, cases, rounds, versus, repeats=1):
    """Alternates the cases, and prints each one's time over that of `versus` within a round."""
    times = {name: [] for name in cases}
    together = dist.barrier if dist.is_initialized() else lambda: None
    for turn in range(rounds):
        for name in list(cases)[:: -1 if turn % 2 else 1]:
            together()
            start = time.perf_counter()
            for _ in range(repeats):
                cases[name]()
            together()
            times[name].append((time.perf_counter() - start) / repeats)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"{title}: {rounds} rounds. Times over those of '{versus}' in the same round:")
        print(f"  {'':34} median ms  ratio (least to most)  ratio of fastest rounds")
        for name, seconds in times.items():
            ratios = [a / b for a, b in zip(seconds, times[versus], strict=True)]
            print(
                f"  {name:34} {statistics.median(seconds) * 1e3:9.3f} "
                f"{statistics.median(ratios):6.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
                f"{min(seconds) / min(times[versus]):8.2f}",
                flush=True,
            )


def torch_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def on_one_rank(tensors):
    tokens = Tokens(None, tensors[0].shape[2])
    return {
        "torch, one rank": lambda: both_passes(torch_attention, *tensors),
        "ours, one rank": lambda: both_passes(lambda q, k, v: attend(q, k, v, tokens), *tensors),
    }


def short():
    for length, repeats in ((16, 100), (512, 1)):
        cases = on_one_rank(inputs(length, 8, 4, batch=4))
        race(f"4 rows of {length}, 8 heads and 4 KV heads", cases, 21, "ours, one rank", repeats)


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group, shares = group, x.new_empty(group.size(), *x.shape)
        dist.all_gather(list(shares.unbind()), x, group)
        return shares

    @staticmethod
    def backward(ctx, grad):
        total = grad.new_empty(grad.shape[1:])
        dist.reduce_scatter(total, list(grad.contiguous().unbind()), group=ctx.group)
        return total, None


def dense_all_gather(length, group, documents=None):
    """All-gather from torch's own parts. Each chunk takes only the keys up to its end, under a ready mask."""
    masks = []
    for span in zigzag.spans(length // group.size(), group.size(), group.rank()):
        hidden = torch.arange(span.start, span.stop)[:, None] < torch.arange(span.stop)
        if documents is not None:
            hidden |= documents[0, span.start : span.stop, None] != documents[0, : span.stop]
        masks.append(torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf))

    def attention(q, k, v):
        shares = AllGather.apply(torch.cat([k, v], 1), group).unbind()
        k, v = zigzag.join(shares, 2).chunk(2, 1)
        parts = [
            F.scaled_dot_product_attention(part, k[:, :, : m.shape[1]], v[:, :, : m.shape[1]], m)
            for part, m in zip(q.chunk(2, 2), masks, strict=True)
        ]
        return torch.cat(parts, 2)

    return attention


def on_two_ranks(length, group):
    whole = inputs(length, 1, 1)
    mine = [shard(x, group, 2) for x in whole]

    def ours(**options):
        return lambda: both_passes(lambda q, k, v: ring_attention(q, k, v, group=group, **options), *mine)

    def with_peer(cases, documents=None):
        peer = dense_all_gather(length, group, documents)
        cases["torch, all-gather with dense mask"] = lambda: both_passes(peer, *mine)
        torch.testing.assert_close(cases["ring"](), both_passes(peer, *mine), atol=1e-4, rtol=1e-4)
        return cases

    alone = {name: case if group.rank() == 0 else lambda: None for name, case in on_one_rank(whole).items()}
    causal = {"ring": ours(), "ours, all-gather": ours(transport="all-gather"), **alone}
    race(f"{length} tokens, causal", with_peer(dict(causal)), ROUNDS[length], "ring")
    ends = torch.tensor(DOCUMENTS).cumsum(0) * length // 100
    documents = torch.bucketize(torch.arange(length), ends, right=True)[None]
    packed = with_peer({"ring": ours(documents=documents)}, documents)
    race(f"{length} tokens, 8 documents", packed, ROUNDS[length], "ring")


def long_on_rank(rank, folder, lengths):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for length in lengths:
        torch.manual_seed(0)
        on_two_ranks(length, dist.group.WORLD)
    dist.destroy_process_group()


def long(lengths):
    print("Measured on 2 ranks of one thread: gloo on loopback, fp32, one head of 64", flush=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(long_on_rank, (folder, lengths), nprocs=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["pairs", "counts", "short", "long"])
    parser.add_argument("--lengths", type=int, nargs="+", choices=list(ROUNDS), default=list(ROUNDS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    parts = {"pairs": pairs, "counts": counts, "short": short, "long": lambda: long(args.lengths)}
    for name, part in parts.items():
        if args.only in (None, name):
            part()


if __name__ == "__main__":
    main()
