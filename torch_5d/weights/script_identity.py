"""Tells a script that is started again from another, for whose export a folder holds."""

import hashlib
import json
import multiprocessing
import sys
from pathlib import Path
from typing import Any


def script_of(**model: Any) -> list[str] | None:
    """A hash of the command line with this JSON about its model, and one of this start of that command.

    A script that is started again makes the same run anew. Two models of one start are two runs.
    """
    if not (script := getattr(sys.modules.get("__main__"), "__file__", None)):
        return None
    command = json.dumps([str(Path(script).resolve()), sys.argv[1:], model]).encode()
    start = multiprocessing.current_process().authkey  # Random, and inherited by workers. A pid may recur.
    return [hashlib.sha256(x).hexdigest()[:16] for x in (command, start)]
