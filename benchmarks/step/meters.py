"""What a rank can measure of itself, on Linux with glibc."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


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


def keep_freed_memory():
    """As a GPU's allocator does. Page faults would cost most to whoever allocates most: the peers."""
    _LIBC.malloc_trim(0)
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def touch_spare_memory():
    """The heap goes on growing for some steps, as it fragments. This takes those page faults beforehand."""
    bytearray(b"\1") * (1024 * _field("/proc/self/status", "RssAnon") // 6)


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


def available():
    return 1024 * _field("/proc/meminfo", "MemAvailable")
