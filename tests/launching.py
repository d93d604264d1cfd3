"""Several workers on the loopback interface, started as users start them."""

import contextlib
import os
import subprocess
import sys

import pytest


@contextlib.contextmanager
def torchrun(workers, *arguments, program=("-m", "engine")):
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(workers)]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*launcher, *program, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            yield job
        finally:
            job.terminate()


def finish_under_torchrun(workers, *arguments, **options):
    with torchrun(workers, *arguments, **options) as job:
        output = job.communicate(timeout=300)[0]
    assert job.returncode == 0, output
    return output
