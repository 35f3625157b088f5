"""The project's own exactness tests, on NCCL ranks that share the GPU."""

import os
import re
import subprocess
import sys
import time

from benchmarks.gpu.processes import ROOT, end_session

_TESTS = {
    2: ["tests/test_invariant.py::TestOneDimension", "tests/tensor/test_async_tp.py"],
    4: ["tests/test_invariant.py::TestPairs", "tests/expert/test_model.py", "tests/context/test_model.py"],
}
# These stand in for a GPU on a CPU, or need the same bits twice. A failure would skip the rest of its class.
_FOR_A_CPU = ("as_under_nccl", "a_gpus_route", "never_written", "tied_scores")
_SMALL = {2: "llama_tp2 and not sequence", 4: "llama_cp2_pp2"}


def run(size, options, deadline):
    """Yields one record for them all. A skipped test has not passed."""
    words = ["-v", "--tb=short", "--color=no", "-p", "no:cacheprovider", "-m", "not slow and not long"]
    chosen = [f"not {name}" for name in _FOR_A_CPU] + [options.only or _SMALL[size] * options.small]
    words += ["-k", " and ".join(filter(None, chosen)), *_TESTS[size]]
    env = os.environ | {"PYTHONUNBUFFERED": "1", "RANKS_SHARE_A_GPU": "1" * (options.device == "cuda")}
    with open(log := options.out / f"tests-{size}.log", "w") as file:
        command = [sys.executable, "-m", "pytest", *words]
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True
        )
        try:
            ending = f"pytest ended with {process.wait(max(deadline - time.monotonic(), 0))}"
        except subprocess.TimeoutExpired:
            ending = "The tests did not end in time"
        finally:
            end_session(process.pid)
    text = log.read_text()
    counts = {x: len(re.findall(rf"\b{x}\b.*\[ *\d+%\]", text)) for x in ("PASSED", "FAILED", "SKIPPED")}
    if process.returncode == 0 and counts["PASSED"] and not counts["SKIPPED"]:
        yield {"check": "exactness tests", "result": counts}
    else:
        yield {"check": "exactness tests", "failed": f"{ending}: {counts}. {log} ends: {text[-1500:]}"}
