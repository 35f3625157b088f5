"""Installs the last commit from a wheel and from a git URL, and uses it outside the checkout.

Each time it trains a shipped recipe by name, checks one, and runs the README's example as printed.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Home:
    """An empty folder with a new virtual environment."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)
        self.environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
        self.environment["PATH"] = f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"

    def run(self, *command: str) -> None:
        print(f"$ {shlex.join(command)}", flush=True)
        if status := subprocess.call(command, cwd=self.folder, env=self.environment):
            sys.exit(f"That command ended with status {status}.")

    def use(self, readme: str) -> None:
        self.run("python", "-c", "import sys, torch_5d; assert torch_5d.__file__.startswith(sys.prefix)")
        self.run("torch-5d", "train", "llama3-8b", "--shrink", "--nproc", "2", "--device", "cpu")
        self.run("torch-5d", "check", "smollm2-135m")
        example = re.search(r"```python\n(# (torch-5d launch .*?)\n.*?)```", readme, re.DOTALL)
        if example is None:
            sys.exit("The README has no example that starts with its command.")
        command = shlex.split(example[2])
        (self.folder / command[-1]).write_text(example[1], encoding="utf-8")
        self.run(*command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="torch", help="the requirement to install, as in torch==2.13.0")
    torch = parser.parse_args().torch
    with tempfile.TemporaryDirectory() as name:
        home = Home(Path(name).resolve())
        home.run("git", "clone", "--quiet", str(ROOT), "source")
        readme = (home.folder / "source/README.md").read_text(encoding="utf-8")
        home.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", "./source")
        home.run("rm", "-rf", "source")
        (wheel,) = (home.folder / "dist").glob("*.whl")
        url = ROOT.as_uri().replace("file://", "file://localhost")  # An older pip refuses one with no host.
        for source in (f"{wheel}[train]", f"torch-5d[train] @ git+{url}"):
            home.run("pip", "install", "--quiet", torch, source)
            home.use(readme)
            home.run("pip", "uninstall", "--quiet", "--yes", "torch-5d")
    print("Both installs work.")


if __name__ == "__main__":
    main()
