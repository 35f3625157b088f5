"""Makes tiny models offload and tile as large ones do, and gives a CPU streams whose copies come late."""

import contextlib
from collections import Counter, deque
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_5d.context import head_groups
from torch_5d.core import host_link, tile_sizes, tiles
from torch_5d.runtime import stash

TINY = tile_sizes.TileSizes(early=0, late=0, tile=512, tokens=1)


@contextlib.contextmanager
def small_sizes(sizes=TINY):
    """Yields the most tiles and groups of heads that one call had, and the bytes that went to the host."""
    seen = Counter()

    def spy(owner, name, note):
        inner = getattr(owner, name)

        def noted(*args):
            result = inner(*args)
            note(result, *args)
            return result

        return mock.patch.object(owner, name, noted)

    def most(key, count):
        seen[key] = max(seen[key], count)

    with (
        mock.patch.multiple(tile_sizes, CPU=sizes, GPU=sizes),
        mock.patch.object(host_link, "PAGE", 1024),
        mock.patch.object(stash, "_ALIGNMENT", 16),
        spy(tiles.TokenTiles, "each", lambda _, self, inputs, seed: most("tiles", self.count(*inputs))),
        spy(head_groups, "_places", lambda found, *_: most("groups", len(found))),
        spy(host_link, "to_host", lambda _, target, source: seen.update(offloaded=source.nbytes)),
    ):
        yield seen


class LateStream(TorchDispatchMode):
    """A copy is made only when the computation has been ordered after it. Until then its target is NaN."""

    def __init__(self):
        super().__init__()
        self.work, self.done = deque(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.copy_.default:
            return op(*args, **kwargs or {})
        target, source = args[:2]
        if self.poisons:
            target.fill_(255 if target.dtype == torch.uint8 else float("nan"))
        self.work.append(lambda: target.copy_(source))
        return target

    def record_event(self):
        return self, self.done + len(self.work)

    def wait_event(self, event):
        self.work.append(lambda: reach(event))

    def wait_stream(self, computation):
        """It is always ahead."""


def reach(event):
    stream, count = event
    while stream.done < count:
        stream.done += 1
        stream.work.popleft()()


def late_streams(waits=True):
    """As a GPU's may be. Without `waits`, the computation goes on when it should wait for a copy."""
    computation = SimpleNamespace(
        wait_event=reach if waits else lambda event: None, wait_stream=lambda x: reach(x.record_event())
    )
    module = SimpleNamespace(current_stream=lambda: computation, stream=lambda stream: stream)

    def streams(link):
        if "late" not in vars(link):
            link.late = LateStream(), LateStream()
            link.late[0].poisons, link.late[1].poisons = False, True
        return link.late

    return mock.patch.multiple(host_link.HostLink, _module=module, _streams=property(streams))
