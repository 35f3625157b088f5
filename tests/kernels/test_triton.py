"""The CUDA forms, without a GPU. Each file gets a process, since Triton picks its mode on import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TRITON = Path(sys.prefix, "triton")  # The Makefile installs it there, where torch does not find it.


@pytest.mark.slow
@pytest.mark.parametrize("file, interpret", [("interpreted.py", "1"), ("compiled.py", "0")])
def test_with_triton(file, interpret, tmp_path):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TRITON)]))
    env = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(HERE / file)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
