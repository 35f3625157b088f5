"""Runs the tests on the oldest and the newest releases of torch and transformers that the package claims.

Each pair gets a virtual environment outside the checkout, about 6 GB, which later runs reuse. Arguments that
are not listed here go to pytest.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def claimed() -> list[list[str]]:
    releases = runpy.run_path(str(ROOT / "torch_5d/core/versions.py"))["RELEASES"]
    return [[".".join(map(str, releases[name][end])) for name in ("torch", "transformers")] for end in (0, 1)]


def tested(folder: Path, torch: str, transformers: str, arguments: list[str]) -> str:
    home = folder / f"torch-{torch}-transformers-{transformers}"
    if not (home / "bin/pip").exists():
        venv.create(home, with_pip=True)
    python = str(home / "bin/python")
    pins = [f"torch=={torch}.*", f"transformers=={transformers}.*"]
    # torchao goes off the path, where the Makefile puts it and the fp8 tests look for it.
    fp8 = ["--no-deps", "--upgrade", "--target", str(home / "fp8"), "torchao==0.18.0"]
    for packages in [*pins, "--editable", f"{ROOT}[dev]"], fp8:
        if subprocess.call([python, "-m", "pip", "install", "--quiet", *packages]):
            return "not installed"
    environment = os.environ | {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    status = subprocess.call([python, "-m", "pytest", "-q", *arguments], cwd=ROOT, env=environment)
    return "failed" if status else "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "torch-5d-versions"))
    parser.add_argument(
        "--pair", nargs=2, action="append", metavar=("TORCH", "TRANSFORMERS"), help="as in: 2.13 5.27"
    )
    args, others = parser.parse_known_args()
    results = {tuple(pair): tested(args.folder.resolve(), *pair, others) for pair in args.pair or claimed()}
    for (torch, transformers), result in results.items():
        print(f"torch {torch}, transformers {transformers}: {result}")
    return int(set(results.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
