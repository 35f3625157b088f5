"""The examples for clusters."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from torch.distributed.run import parse_args

from tests.train.command import PATIENCE
from tests.train.tiny import numbers_of, plain_run, write_recipe
from torch_5d.core.comm.rendezvous import agree_on_attempt

EXAMPLES = Path(__file__).parents[2] / "examples"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# Two network namespaces that see nothing but each other, over a virtual cable.
NODES = """
set -e
unshare --net sleep 600 > /dev/null 2>&1 &
other=$!
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
there() { nsenter --target $other --net "$@"; }
ip link add name cable type veth peer name cable netns $other
up='ip link set lo up; ip link set dev cable up; ip address add $0/24 dev cable'
sh -ec "$up" 192.0.2.1
there sh -ec "$up" 192.0.2.2
there "$0" 1 2 192.0.2.1 "$@" &
"$0" 0 2 192.0.2.1 "$@"
wait $!
kill $other
"""


def test_ranks_agree_on_each_attempt_whatever_the_last_one_left():
    store, patience, attempts = dist.HashStore(), timedelta(seconds=30), []
    for size in (3, 3, 5, 1, 2):
        with ThreadPoolExecutor(size) as pool:
            waiting = [
                pool.submit(agree_on_attempt, store, rank, size, patience) for rank in range(size)[::-1]
            ]
        (attempt,) = {future.result() for future in waiting}
        attempts.append(attempt)
        with pytest.raises(dist.DistStoreError, match="Only 1 of 4 ranks"):
            agree_on_attempt(store, 0, 4, timedelta(seconds=0.01))
    assert len(set(attempts)) == 5


def test_slurm_starts_one_torchrun_a_node(tmp_path):
    for name, body in {"srun": 'printf "%s\\n" "$@"', "scontrol": "echo first; echo second"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "both", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7"}
    command = ["bash", EXAMPLES / "slurm.sbatch", "my recipe.toml"]
    words = subprocess.check_output(command, env=job | {"PATH": f"{tmp_path}:{PATH}"}, text=True).splitlines()
    args = parse_args(words[words.index("torchrun") + 1 :])
    assert (args.nnodes, args.rdzv_endpoint, args.training_script) == ("2", "first:29500", "torch_5d")
    assert args.training_script_args == ["train", "my recipe.toml"]


@pytest.mark.slow
def test_two_nodes_train_as_one_process_and_survive_a_dead_rank(tmp_path):
    probe = "unshare --map-root-user --net ip link add name x0 type veth peer name x1 && command -v nsenter"
    if (tried := subprocess.run(probe, shell=True, capture_output=True, text=True)).returncode:
        pytest.skip(f"Network namespaces cannot be made here: {tried.stderr.strip()}")
    recipe, out, err = write_recipe(tmp_path), tmp_path / "out", tmp_path / "err"
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", NODES, EXAMPLES / "multinode.sh", recipe]
    command += [
        "--json",
        "--device=cpu",
        "--checkpoint.enable",
        "--checkpoint.interval=1",
        "--parallelism.pipeline_parallel_degree=2",
    ]
    env = os.environ | {"PATH": PATH, "GLOO_SOCKET_IFNAME": "cable", "RANKS_PER_NODE": "1"}
    with out.open("w") as stdout, err.open("w") as stderr:
        job = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=env, start_new_session=True)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (tmp_path / "outputs/checkpoint/step-1").exists():
            assert job.poll() is None and time.monotonic() < deadline, err.read_text()
            time.sleep(0.002)
        ranks = {p.environ().get("RANK"): p for p in psutil.Process(job.pid).children(recursive=True)}
        assert len({os.readlink(f"/proc/{ranks[rank].pid}/ns/net") for rank in "01"}) == 2
        ranks["1"].kill()
        assert job.wait(PATIENCE) == 0, err.read_text()
    finally:
        if job.poll() != 0:
            os.killpg(job.pid, signal.SIGTERM)
    summary = json.loads(out.read_text())
    assert summary["world_size"] == 2 and summary["resumed_from"]
    *steps, _, held_out = plain_run(recipe)
    assert numbers_of(summary) == pytest.approx(
        [*steps[6 - 2 * len(summary["training"]) :], held_out], rel=1e-4
    )
