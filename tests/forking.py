"""Starts the trainer's ranks and torch engines as forks of a process that has done their imports.

A new interpreter spends five seconds on torch and transformers, which was half of the tests' time. A fork is a child
of the process that asked for it, with that one's environment and output, and runs the same entry point. Graders, vLLM,
and all that a test starts from the command line are new interpreters, as they are for users.
"""

import ctypes
import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from types import SimpleNamespace

from tango_fast.runtime import processes

_PYTHON = sys.executable
_server = []  # the socket of this process's own
_one_at_a_time = threading.Lock()


def install():
    processes.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _popen})


def _popen(command, *, env, **options):
    fresh = "VLLM_CACHE_ROOT" in env or "OPENBLAS_NUM_THREADS" in env or command[0] != _PYTHON
    return (subprocess.Popen if fresh else _Fork)(command, env=env, **options)


class _Fork(subprocess.Popen):
    def __init__(self, command, *, env, pass_fds, process_group, stdin):
        self._request = command[-2:], env, os.getcwd(), (1, 2, *pass_fds), process_group
        super().__init__(command)

    def _execute_child(self, *_):
        with _one_at_a_time:
            if not _server:
                _start_server()
            ctypes.CDLL(None).prctl(processes._PR_SET_CHILD_SUBREAPER, 1)  # so that the orphan becomes our child
            socket.send_fds(_server[0], [pickle.dumps(self._request)], self._request[3])
            self.pid = int(_server[0].recv(32))
            ctypes.CDLL(None).prctl(processes._PR_SET_CHILD_SUBREAPER, 0)
        self._child_created = True


def _start_server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        _server.append(ours)
        _start_server.process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=[theirs.fileno()],
        )


def _serve(asker):
    """Returns only in a fork, with its request."""
    while True:
        request, descriptors, *_ = socket.recv_fds(asker, 2**17, 16)
        if not request:
            os._exit(0)
        reader, writer = os.pipe()
        middle = os.fork()
        if not middle:
            orphan = os.fork()
            if not orphan:
                for each in (reader, writer, asker.detach()):
                    os.close(each)
                return pickle.loads(request), descriptors
            os.write(writer, b"%d" % orphan)
            os._exit(0)
        os.waitpid(middle, 0)
        asker.send(os.read(reader, 32))
        for each in (reader, writer, *descriptors):
            os.close(each)


def _become_a_worker(asker):
    import torch

    (arguments, env, folder, numbers, group), descriptors = _serve(asker)
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, 700) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():  # its own server, made while it has no threads
        ours.close()
        for each in numbers[2:]:
            os.close(each)
        return _become_a_worker(theirs)
    theirs.close()
    _server[:] = [ours]

    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    sys.path[:] = env["PYTHONPATH"].split(os.pathsep)
    sys.argv[1:] = arguments
    if group is not None:
        os.setpgid(0, group)
    if "OMP_NUM_THREADS" in env:
        torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    deadline = time.monotonic() + 5
    while os.getppid() != int(arguments[1]) and time.monotonic() < deadline:
        time.sleep(0.001)
    try:
        processes._main()
    except SystemExit as ending:
        os._exit(ending.code or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOPS)
    with processes.fast_imports():
        import tango_fast.commands.startup.launch  # noqa: F401
    install()
    _become_a_worker(socket.socket(fileno=int(sys.argv[1])))
