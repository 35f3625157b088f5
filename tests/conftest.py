import multiprocessing
import os
import sys

os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

# Imports cost a rank 6 CPU seconds, so ranks fork from one server that has made them.
multiprocessing.set_start_method("forkserver", force=True)
multiprocessing.set_forkserver_preload(["tests.preload"])
