"""The CUDA forms, without a GPU. Each file gets a process, since Triton picks its mode on import."""

import importlib.util
import multiprocessing
import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TRITON = Path(sys.prefix, "triton")  # The Makefile installs it there, where torch does not find it.


def run(file, interpret, log):
    with open(log, "w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.update(TRITON_INTERPRET=interpret, TRITON_CACHE_DIR=str(log.parent))
    sys.path.append(str(TRITON))
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", str(HERE / file)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "file, interpret", [("interpreted.py", "1"), ("compiled.py", "0"), ("lowered.py", "0")]
)
def test_with_triton(file, interpret, tmp_path):
    # The fork server's torch has imported any Triton on the path, or else its Inductor has found none.
    fresh = importlib.util.find_spec("triton") or file == "lowered.py"
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    process = context.Process(target=run, args=(file, interpret, log := tmp_path / "log"), daemon=True)
    process.start()
    process.join(600)
    assert process.exitcode == 0, log.read_text()
