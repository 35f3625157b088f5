"""What a rank can measure of itself, on Linux with glibc."""

import ctypes
import re
import threading
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class _Heap(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t) for name in ("_0", "_1", "_2", "_3", "mapped", "_5", "_6", "used", "_8", "_9")
    ]


_LIBC.mallinfo2.restype = _Heap


def keep_freed_memory():
    """As a GPU's allocator does. Page faults would cost most to whoever allocates most, which is the peers."""
    _LIBC.malloc_trim(0)
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def in_use():
    heap = _LIBC.mallinfo2()
    return heap.used + heap.mapped


class Peak:
    """The most bytes in use, looked at every 2 ms. That takes time, so a step with it is not timed."""

    def __enter__(self):
        self.bytes, self.done = in_use(), threading.Event()
        self.thread = threading.Thread(target=self._watch)
        self.thread.start()
        return self

    def _watch(self):
        while not self.done.wait(0.002):
            self.bytes = max(self.bytes, in_use())

    def __exit__(self, *_):
        self.done.set()
        self.thread.join()


def _field(file, key):
    return int(re.search(rf"{key}:\s+(\d+)", Path(file).read_text())[1])


def written():
    """By this process. In a step, that is what gloo sends."""
    return _field("/proc/self/io", "wchar")


def available():
    return 1024 * _field("/proc/meminfo", "MemAvailable")
