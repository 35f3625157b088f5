"""The torchtitan plug-in: its trainer and models, with our ring, our dispatch and our schedules.

Under torchtitan 0.2.2, importing this package registers the plug-in, and `JobConfig` adds the section
`[torch_5d]`. Under 0.4.0, `extend(config)` returns a config that uses it.
"""

import sys
from typing import Any

from torch_5d.titan import release

# Loaded by a torchtitan that we do not support, the plug-in must not pass for active.
if release.installed() in release.SUPPORTED or "torchtitan" in sys.modules:
    release.binding()


def __getattr__(name: str) -> Any:
    if name not in release.SUPPORTED.values():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(release.binding(name), name)
