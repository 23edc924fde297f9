"""`subprocess.run` for the built programs, through fork_server.cpp."""

import functools
import os
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"


@functools.lru_cache(maxsize=4)
def _server(program, environment):
    """Libraries read the environment as they load. A server ends when its socket is dropped."""
    ours, theirs = socket.socketpair()
    with theirs:
        environment = dict(environment, LD_PRELOAD=BUILD / "tests/libfork_server.so")
        return ours, subprocess.Popen([program], stdin=theirs, env=environment)


def run(command, input=None, cwd=".", env=None, **others):
    """The output is bytes. With `others`, the program gets a process of its own."""
    input = input.encode() if isinstance(input, str) else input
    fits_a_pipe = len(input or b"") <= 4096
    if others or not fits_a_pipe or not Path(command[0]).is_relative_to(BUILD):
        options = {"input": input, "cwd": cwd, "env": env, **others}
        return subprocess.run(command, capture_output=True, timeout=600, **options)
    environment = dict(env or os.environ, PYTEST_CURRENT_TEST="")
    connection, _ = _server(command[0], frozenset(environment.items()))
    stdin, to_stdin = os.pipe()
    os.write(to_stdin, input or b"")
    os.close(to_stdin)
    file = tempfile.TemporaryFile
    with open(stdin), file() as out, file() as errors, file(buffering=0) as request:
        request.write(b"".join(os.fsencode(x) + b"\0" for x in [os.path.abspath(cwd), *command]))
        socket.send_fds(
            connection, [b"!"], [stdin, out.fileno(), errors.fileno(), request.fileno()]
        )
        status = os.waitstatus_to_exitcode(*struct.unpack("i", connection.recv(4)))
        out.seek(0), errors.seek(0)
        return subprocess.CompletedProcess(command, status, out.read(), errors.read())
