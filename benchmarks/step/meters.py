"""What a rank can measure of itself, on Linux with glibc."""

import ctypes
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_LIBC.sbrk.restype = _LIBC.malloc.restype = ctypes.c_void_p
_LIBC.sbrk.argtypes = _LIBC.free.argtypes = [ctypes.c_void_p]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _MADV_POPULATE_WRITE = -1, -4, 23
_BLOCK = 2**22


def preloaded(folder):
    """The environment of a process that can ask for `in_use`."""
    library = Path(folder, "heap.so")
    try:
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("heap.c")], check=True
        )
    except (OSError, subprocess.CalledProcessError):
        sys.exit("The benchmark needs Linux with glibc, and a C compiler called cc.")
    return os.environ | {"LD_PRELOAD": str(library)}


class Heap:
    """Keeps freed memory in a step, as a GPU's allocator does, and gives it back between steps.

    Page faults would cost most to whoever allocates most: the peers. So they are all taken before the step.
    """

    def __init__(self):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        self.start = self.end = _LIBC.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE

    def rest(self):
        """A heap goes on growing for some steps, as it fragments. One that grew gets room for more."""
        if _LIBC.sbrk(0) > self.end + 2 * _BLOCK:
            self.end = self.start + (_LIBC.sbrk(0) - self.start) * 5 // 4
        _LIBC.malloc_trim(0)

    def wake(self):
        blocks = []
        while _LIBC.sbrk(0) < self.end and (block := _LIBC.malloc(_BLOCK)):
            blocks.append(block)
        for block in blocks:
            _LIBC.free(block)
        if _LIBC.madvise(self.start, max(_LIBC.sbrk(0) - self.start, 0), _MADV_POPULATE_WRITE):
            raise OSError("The benchmark needs Linux 5.14 or later, to take page faults beforehand.")


def in_use():
    return ctypes.c_long.in_dll(_LIBC, "heap_now").value


def take_peak():
    """The most that was in use since the last time."""
    peak = ctypes.c_long.in_dll(_LIBC, "heap_peak")
    found, peak.value = peak.value, in_use()
    return found


def _field(file, key):
    return int(re.search(rf"{key}:\s+(\d+)", Path(file).read_text())[1])


def written():
    """By this process. In a step, that is what gloo sends."""
    return _field("/proc/self/io", "wchar")


def spare():
    """What may still be taken. A third is left, since a virtual machine may have less than it shows."""
    return 1024 * (_field("/proc/meminfo", "MemAvailable") - _field("/proc/meminfo", "MemTotal") // 3)
