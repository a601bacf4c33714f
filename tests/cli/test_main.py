"""What every command does alike."""

import os
import subprocess

import pytest

from support import mlassay_command


@pytest.mark.slow
def test_a_closed_pipe_gets_one_message_and_keeps_the_exit_code(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = mlassay_command("cache", "--cache-dir", tmp_path)
    done = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert done.returncode == 0
    assert done.stderr == "mlassay: the output's pipe was closed; the rest is dropped\n"
