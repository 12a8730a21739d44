"""A fork server that starts the trainer's ranks and torch engines quickly in tests.

A new interpreter spends five seconds importing torch and transformers, which would be half of the tests' time. The
server imports them once, and forks a worker for each request. The worker becomes a child of the process that requested
it, gets that process's environment and output, and runs the usual entry point. Graders, vLLM, and everything that a
test starts from the command line are still new interpreters, as they are for users.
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

from tango_fast.runtime import processes, signals

_PYTHON = sys.executable
_server = []  # This holds the socket to this process's fork server, once that has started.
_server_lock = threading.Lock()


def install():
    """Make `processes.Worker` start its children through the fork server."""
    processes.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _popen})


def _popen(command, *, env, **options):
    """Start a worker as a fork, unless it is a vLLM engine or a grader, or needs another interpreter."""
    needs_interpreter = "VLLM_CACHE_ROOT" in env or "OPENBLAS_NUM_THREADS" in env or command[0] != _PYTHON
    return (subprocess.Popen if needs_interpreter else _Fork)(command, env=env, **options)


class _Fork(subprocess.Popen):
    """A `Popen` whose process is forked by the server."""

    def __init__(self, command, *, env, pass_fds, process_group, stdin):
        self._request = command[-2:], env, os.getcwd(), (1, 2, *pass_fds), process_group
        super().__init__(command)

    def _execute_child(self, *_):
        with _server_lock:
            if not _server:
                _start_server()
            ctypes.CDLL(None).prctl(processes._PR_SET_CHILD_SUBREAPER, 1)  # This process then adopts the fork.
            socket.send_fds(_server[0], [pickle.dumps(self._request)], self._request[3])
            self.pid = int(_server[0].recv(32))
            ctypes.CDLL(None).prctl(processes._PR_SET_CHILD_SUBREAPER, 0)
        self._child_created = True


def _start_server():
    client_end, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_end:
        _server.append(client_end)
        _start_server.process = subprocess.Popen(
            [sys.executable, __file__, str(server_end.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=[server_end.fileno()],
        )


def _serve(client):
    """Fork a worker for each request, until the client disconnects.

    This returns only in a worker, with its request and file descriptors. Each worker is forked through an intermediate
    process that exits at once, so that the worker is orphaned and the client adopts it.
    """
    while True:
        request, descriptors, *_ = socket.recv_fds(client, 2**17, 16)
        if not request:
            os._exit(0)
        reader, writer = os.pipe()
        intermediate_pid = os.fork()
        if not intermediate_pid:
            worker_pid = os.fork()
            if not worker_pid:
                for descriptor in (reader, writer, client.detach()):
                    os.close(descriptor)
                return pickle.loads(request), descriptors
            os.write(writer, b"%d" % worker_pid)
            os._exit(0)
        os.waitpid(intermediate_pid, 0)
        client.send(os.read(reader, 32))
        for descriptor in (reader, writer, *descriptors):
            os.close(descriptor)


def _run_server(client):
    """Run the fork server. In each forked worker, take on the requested settings and run the worker's entry point."""
    import torch

    (arguments, env, folder, numbers, group), descriptors = _serve(client)
    # Give the descriptors the numbers that they have in the client. Moving them out of the way first avoids clashes.
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 700) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)

    client_end, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():  # The worker needs a fork server of its own, which must be forked before it starts any thread.
        client_end.close()
        for descriptor in numbers[2:]:
            os.close(descriptor)
        return _run_server(server_end)
    server_end.close()
    _server[:] = [client_end]

    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    sys.path[:] = env["PYTHONPATH"].split(os.pathsep)
    sys.argv[1:] = arguments
    if group is not None:
        os.setpgid(0, group)
    if "OMP_NUM_THREADS" in env:
        torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    deadline = time.monotonic() + 5  # The entry point exits unless the client has already adopted this process.
    while os.getppid() != int(arguments[1]) and time.monotonic() < deadline:
        time.sleep(0.001)
    try:
        processes._main()
    except SystemExit as exit_request:
        os._exit(exit_request.code or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    with processes.fast_imports():
        import tango_fast.commands.startup.launch  # noqa: F401
    install()
    _run_server(socket.socket(fileno=int(sys.argv[1])))
