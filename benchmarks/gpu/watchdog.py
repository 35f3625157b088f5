"""Jobs in which rank 1 hangs must end by themselves, and say where it is."""

import re
import time

from benchmarks.gpu.processes import ranks

_VERDICTS = {
    "host": r"Rank 1 is stuck after clip_grad_norm_.* in _load_data",
    "backward": r"Rank 1 is stuck in forward_backward.* in _load_data",  # on autograd's own thread
    "kernel": r"The GPU of rank 1 is stuck in a kernel",
}


def run(options, deadline):
    for fault, verdict in _VERDICTS.items():
        name = f"a hang in the {fault}"
        if options.only not in name or (fault == "kernel" and options.device == "cpu"):
            continue
        logs = [options.out / f"watchdog-{fault}-{rank}.log" for rank in range(2)]
        for log in logs:
            log.write_text("")
        limit = min(deadline, time.monotonic() + options.seconds / 3)
        with ranks("train_with_fault", options, [(fault, log) for log in logs]) as processes:
            for process in processes:
                process.join(max(limit - time.monotonic(), 0))
            statuses = [process.exitcode for process in processes]
        said = "".join(log.read_text() for log in logs)
        if all(statuses) and (found := re.search(verdict, said)):
            yield {"check": name, "result": found[0]}
        else:
            yield {
                "check": name,
                "failed": f"The ranks' statuses are {statuses}, and they said: {said[-800:]}",
            }
