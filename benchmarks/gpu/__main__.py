"""Checks and times the CUDA path on one GPU, with no download. It prints a JSON line for each part.

    make gpu-check
    python -m benchmarks.gpu --device cpu --small    only shows that this program runs

It exits with 1 if any part fails, after trying them all.
"""

import argparse
import json
import sys
import time
import traceback

import torch
import torch.distributed as dist

import torch_5d as t5
from benchmarks.gpu import exact, speed


def _passes(name, part, *args, **options):
    began = time.perf_counter()
    try:
        found = {"result": part(*args, **options)}
    except Exception as error:
        traceback.print_exc()
        found = {"failed": f"{type(error).__name__}: {error}"[:500]}
    print(json.dumps({"part": name, **found, "took_s": round(time.perf_counter() - began, 1)}), flush=True)
    return "result" in found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, and no compiling")
    args = parser.parse_args()
    device, small = args.device, args.small
    if device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Use PYTHON=<a Python whose torch has CUDA>.")
    t5.init_mesh(device=device)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(json.dumps({"device": name, "torch": torch.__version__, "backend": dist.get_backend()}))
    passed = [
        _passes(name, part, device, **options)
        for name, (part, options) in exact.checks(device, small).items()
    ]
    for compiled in (False, True)[: 2 - small]:
        passed.append(_passes("Llama 1B" + ", compiled" * compiled, speed.llama, device, small, compiled))
    dist.destroy_process_group()
    passed.append(_passes("ring", speed.ring, device, small))
    passed.append(_passes("one rank of Llama 70B", speed.large_layout, device, small))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
