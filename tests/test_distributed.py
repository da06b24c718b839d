"""A real run on two processes, over loopback."""

import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.two_processes import SAVED


def launch(folder, first):
    """The loss of each step, and the share of the state that the first process holds."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def start(process):
        command = [
            sys.executable,
            "-m",
            "tests.two_processes",
            *map(str, (process, port, folder, first)),
        ]
        return subprocess.run(
            command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=80
        )

    results = list(ThreadPoolExecutor(2).map(start, range(2)))
    assert [result.returncode for result in results] == [0, 0], (
        results[0].stderr + results[1].stderr
    )
    losses = [float.fromhex(x) for x in re.findall(r"loss \d+ (\S+)", results[0].stdout)]
    return losses, float(re.search(r"share (\S+)", results[0].stdout)[1])


def test_a_resumed_run_matches_the_uninterrupted_one(tmp_path):
    whole, share = launch(tmp_path, 0)
    resumed, _ = launch(tmp_path, SAVED)
    assert resumed == whole[SAVED:] != []
    assert whole[-1] < 0.8 * whole[0]
    assert share < 0.51
