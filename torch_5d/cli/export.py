"""`torch-5d export`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from torch_5d.checkpoint import manifest
from torch_5d.recipe import command
from torch_5d.recipe.errors import RunError
from torch_5d.weights.errors import CheckpointError

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="turn a checkpoint into a Hugging Face folder",
        description="Turn a checkpoint of any layout into a folder that from_pretrained loads.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run's folder for its newest"
    )
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name.lower(), name.lower()),
        choices=list(_DTYPES.values()),
        help="cast the weights (default: the model's own)",
    )
    parser.add_argument(
        "--max-shard-gb", type=_size, default=5.0, metavar="GB", help="of a file (default: 5)"
    )
    parser.add_argument("--merge", action="store_true", help="a LoRA run's merged model, not its adapter")
    parser.add_argument("--base", metavar="MODEL", help="a LoRA run's base model, if it has moved")
    parser.add_argument(
        "--force",
        action="store_true",
        help="even over another model, or if transformers cannot hold all of this one",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON summary")
    parser.set_defaults(run=run)


def _size(text: str) -> float:
    try:
        if 0 < (size := float(text)) < 1e9:
            return size
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is no size. Use a number of GB above 0.")


def run(args: argparse.Namespace) -> int:
    try:
        document = _export(args)
    except (CheckpointError, ValueError, OSError) as error:
        return command.failed(RunError(error) if isinstance(error.__cause__, OSError) else error, args.json)
    size = f"{document['tensors']} tensors, {document['bytes'] / 1e6:,.1f} MB"
    text = f"Exported {document['checkpoint']} to {document['out']}: {size}."
    print(json.dumps(document, indent=2) if args.json else text)
    return 0


def _export(args: argparse.Namespace) -> dict[str, Any]:
    if not (args.checkpoint and args.out):
        raise ValueError("CHECKPOINT and OUT must be names of folders, and one is empty.")
    checkpoint = Path(args.checkpoint).expanduser()
    if not checkpoint.is_dir():
        manifest.Manifest.read(checkpoint)  # It says what is wrong, without the wait for torch.

    import torch

    from torch_5d.export.folder import export_checkpoint
    from torch_5d.weights import safetensors_io

    checkpoint, dtype = _newest(checkpoint), args.dtype and getattr(torch, args.dtype)
    size = math.ceil(args.max_shard_gb * 1e9)
    exported = export_checkpoint(checkpoint, Path(args.out), dtype, size, args.force, args.merge, args.base)
    outputs = [output for file in exported.weights.values() for output in file.values()]
    return {
        "checkpoint": str(checkpoint),
        "out": args.out,
        "files": sorted([*exported.weights, *exported.texts, *exported.side_files]),
        "tensors": len(outputs),
        "bytes": sum(safetensors_io.nbytes(output.form) for output in outputs),
    }


def _newest(folder: Path) -> Path:
    from torch_5d.checkpoint import retention

    for run in () if (folder / manifest.NAME).exists() else (folder, folder / "checkpoint"):
        if found := retention.whole(run):
            if (newest := retention.history(run)[0].path) != found[0][1]:
                command.warn([f"{newest} is not whole, and is passed over."])
            return found[0][1]
    return folder
