"""Starting local ranks, which talk over loopback."""

import socket
import subprocess
import sys

from support.processes import child_environment


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_together(*commands):
    """Run (arguments, environment) pairs at once, and return all that they print."""
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=child_environment(OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="", **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for arguments, variables in commands
    ]
    try:
        output = "".join(process.communicate(timeout=240)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0] * len(processes), output
    return output


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return run_together(([*launcher, "--master-port", free_port(), *arguments], loopback))
