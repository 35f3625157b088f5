"""`python -m torchtitan.train`, with the plug-in loaded first. It needs no triton."""

import runpy

from torch_5d.titan import release

if __name__ == "__main__":
    release.binding()
    runpy.run_module("torchtitan.train", run_name="__main__", alter_sys=True)
