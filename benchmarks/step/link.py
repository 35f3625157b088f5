"""A slow link: loopback with a token bucket, in a network namespace of our own."""

import contextlib
import subprocess
import sys

# Both ranks share it. A rank then computes about 1,000 FLOPs for each byte that it can send, as an H100
# does on NVLink.
RATE = "2gbit"


def isolated(command):
    """The command, run where limiting loopback touches nothing else."""
    try:
        subprocess.run(["unshare", "-rn", "tc", "qdisc", "show"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit("The limited link needs `unshare -rn`, and tc from iproute2. Use --links loopback.")
    return ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]


@contextlib.contextmanager
def using(link):
    bucket = ["dev", "lo", "root", "tbf", "rate", RATE, "burst", "512kb", "latency", "1s"]
    if link == "limited":
        subprocess.run(["tc", "qdisc", "add", *bucket], check=True)
    try:
        yield
    finally:
        if link == "limited":
            subprocess.run(["tc", "qdisc", "del", *bucket[:3]], check=True)
