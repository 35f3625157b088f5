"""Without a supported torchtitan, the plug-in says so. Each case needs a fresh interpreter."""

import subprocess
import sys

import pytest

_PRETEND = """
import importlib.metadata as m, sys
def version(name, real=m.version):
    if name == "torchtitan" and not {found!r}:
        raise m.PackageNotFoundError(name)
    return {found!r} if name == "torchtitan" else real(name)
m.version = version
"""


def run(found, program):
    code = _PRETEND.format(found=found) + program
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("found", "start"),
    [(None, "torchtitan is not installed."), ("0.3.0", "torchtitan 0.3.0 is installed. The plug-in runs")],
)
def test_the_command(found, start):
    done = run(
        found, "from torch_5d.cli import main; sys.exit(main('train demo --trainer torchtitan'.split()))"
    )
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: {start}")


def test_loaded_by_another_release_it_does_not_pass_for_active():
    done = run("0.2.1", "sys.modules['torchtitan'] = sys; import torch_5d.titan")
    assert "UnsupportedRelease: torchtitan 0.2.1 is installed." in done.stderr
