"""Local ranks: what they listen on, how they are started, and how they end."""

import io
import ipaddress
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import torch_5d as t5
from tests import tiny
from torch_5d.cli import main
from torch_5d.recipe.errors import InputError, Interruption, RunError
from torch_5d.train import launch
from torch_5d.train.stopping import deferring_sigterm


def _launch(start, pipe):
    try:
        pipe.send(start())
    except BaseException as error:
        pipe.send(error)


def launched(start):
    """What `start` returns or raises, in a process from the fork server."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_launch, args=(start, theirs))
    process.start()
    try:
        assert ours.poll(60), "The launcher has not ended."
        return ours.recv()
    finally:
        process.kill()


def on_two_ranks(work):
    return launched(partial(launch.on_local_ranks, work, 2, "cpu"))


def listening(folder):
    t5.save(folder, t5.parallelize(tiny.tiny("llama"), t5.init_mesh(device="cpu")))
    return addresses_under(psutil.Process().parent() if dist.get_world_size() > 1 else psutil.Process())


def addresses_under(launcher):
    processes = [launcher, *launcher.children(recursive=True)]
    found = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    dist.barrier()
    return found


def on_a_machine_set_up_for_a_cluster(ranks, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "cluster0"
    work = partial(listening, folder)
    return launch.on_local_ranks(work, ranks, "cpu") if ranks > 1 else launch.run_here(work, "cpu")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_local_job_listens_on_loopback_alone(ranks, tmp_path):
    addresses = launched(partial(on_a_machine_set_up_for_a_cluster, ranks, tmp_path))
    assert len(addresses) >= ranks and all(ipaddress.ip_address(x).is_loopback for x in addresses)


def listening_after_a_save_as_torchtitans(folder):
    dist.init_process_group("gloo")
    in_a_process = dcp.state_dict_saver.AsyncCheckpointerType.PROCESS
    dcp.async_save({"x": torch.ones(1)}, checkpoint_id=folder, async_checkpointer_type=in_a_process).result()
    found = addresses_under(psutil.Process().parent())
    for child in multiprocessing.active_children():
        child.kill()
    return found


@pytest.mark.slow
def test_so_does_the_process_that_torch_saves_in(tmp_path):
    work = partial(listening_after_a_save_as_torchtitans, tmp_path)
    addresses = launched(partial(launch.on_local_ranks, work, 1, "cpu"))
    assert addresses and all(ipaddress.ip_address(x).is_loopback for x in addresses)


def interrupt_while_stopped():
    if os.environ["RANK"] == "0":
        time.sleep(0.3)
        os.kill(os.getppid(), signal.SIGINT)
    os.kill(os.getpid(), signal.SIGSTOP)


def terminate_after_the_last_step():
    with deferring_sigterm(True):
        pass
    if os.environ["RANK"] == "0":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)


def fail_beside_a_rank_that_ignores_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.environ["RANK"] == "1":
        raise InputError("Bad.")
    time.sleep(600)


def die():
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


@pytest.mark.parametrize(
    ("work", "kind", "text"),
    [
        (interrupt_while_stopped, KeyboardInterrupt, ""),
        (terminate_after_the_last_step, RunError, "Stopped by SIGTERM."),
        pytest.param(fail_beside_a_rank_that_ignores_sigterm, InputError, "Bad.", marks=pytest.mark.slow),
        (die, Interruption, "Rank 1 was ended by SIGKILL. It may have run out of memory."),
    ],
)
def test_the_launcher_ends_its_ranks_and_names_the_cause(work, kind, text):
    error = on_two_ranks(work)
    assert (type(error), str(error)) == (kind, text)


def test_cpu_ranks_are_not_forked_where_a_gpu_is_visible(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert launch.start_method("cpu") == launch.start_method("cuda") == "spawn"


def test_a_cpu_run_hides_the_gpus_before_torch_is_imported():
    program = (
        "import os, sys; from torch_5d.cli import main; main(['train', 'none.toml', '--device=cpu']);"
        "print(repr(os.environ['CUDA_VISIBLE_DEVICES']), 'torch' in sys.modules)"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"'' False\n"


def command(*argv):
    sys.stdout = io.StringIO()  # The fork server's is another test's file.
    return main(argv)


@pytest.mark.slow
def test_a_program_of_ones_own_gets_its_ranks_and_its_arguments(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import sys, pathlib, torch_5d\n"
        "mesh = torch_5d.init_mesh(device='cpu')\n"
        "pathlib.Path(f'{__file__}.{mesh.get_rank()}').write_text(f'{mesh.size()} {sys.argv[1:]}')\n"
    )
    assert launched(partial(command, "launch", "--nproc=2", "--device=cpu", str(program), "--a.b", "1")) == 0
    assert [path.read_text() for path in tmp_path.glob("program.py.*")] == ["2 ['--a.b', '1']"] * 2
