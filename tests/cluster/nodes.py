"""Several nodes on one machine. Each has its own network namespace, host name and /etc/hosts.

The namespaces are joined only to each other, through a bridge in one more, so no packet can leave them. As on stock
Debian, each node's own name resolves to 127.0.1.1.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

_ENTER = """
hostname "$1" && mount --bind "$2/hosts" /etc/hosts && mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf || exit 99
eval "$3" || exit 99
shift 3
exec "$@"
"""
_FOR_LOOPBACK = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "MASTER_ADDR")  # The test process sets these for itself.


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def wait_until(condition, seconds=120, explain=str):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)


class Node:
    def __init__(self, namespace, number, count, folder):
        self.namespace = namespace
        self.number = number
        self.name = f"node{number}"
        self.address = f"10.77.0.{number + 1}"
        self.folder = folder / self.name
        self.folder.mkdir()
        others = [f"10.77.0.{other + 1} node{other}" for other in range(count) if other != number]
        (self.folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", f"127.0.1.1 {self.name}", *others, ""]))
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.log = self.folder / "output.log"

    def command(self, *words, setup="true"):
        """Return the command that runs `words` on this node, after the shell command `setup`."""
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--mount", "sh", "-c", _ENTER, "sh"]
        return [*enter, self.name, str(self.folder), setup, *map(str, words)]

    def environment(self, **more):
        inherited = {name: value for name, value in os.environ.items() if name not in _FOR_LOOPBACK}
        fixed = {"OMP_NUM_THREADS": "1", "VLLM_NO_USAGE_STATS": "1"}
        return inherited | fixed | {name: str(value) for name, value in more.items()}

    def start(self, *words, setup="true", cwd=None, **env):
        with self.log.open("a") as log:
            command = self.command(*words, setup=setup)
            return subprocess.Popen(command, stdout=log, stderr=log, env=self.environment(**env), cwd=cwd)

    def output(self):
        return self.log.read_text()

    def errors(self):
        return [line for line in self.output().splitlines() if line.startswith("error: ")]

    def processes(self):
        processes = []
        for pid in ip("netns", "pids", self.namespace).split():
            with suppress(psutil.NoSuchProcess):
                processes.append(psutil.Process(int(pid)))
        return processes

    def rank(self):
        """Return the process of this node's first rank. Its watchdog is a fork, and so has the same command."""
        ranks = []
        for process in self.processes():
            with suppress(psutil.Error):
                if "RANK" in process.environ() and "tango_fast" in process.cmdline():
                    ranks.append(process)
        parents = [process for process in ranks if process.parent() not in ranks]
        return min(parents, key=lambda process: process.environ()["RANK"])

    def engine(self):
        return next(child for child in self.rank().children() if "-engine-" in os.readlink(f"/proc/{child.pid}/fd/2"))

    def signal_all(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def set_link(self, state):
        ip("-n", self.namespace, "link", "set", "eth0", state)


@contextmanager
def nodes_in(folder, count):
    """Yield `count` nodes that keep their files in `folder`, and afterwards end their processes and remove them."""
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    if not shutil.which("ip"):
        pytest.skip("making network namespaces needs iproute2")
    switch = f"tango-{secrets.token_hex(4)}"
    try:
        ip("netns", "add", switch)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"this machine does not allow network namespaces: {error.stderr.strip()}")
    nodes = []
    try:
        ip("-n", switch, "link", "add", "name", "br0", "up", "type", "bridge")
        for number in range(count):
            node = Node(f"{switch}-{number}", number, count, folder)
            ip("netns", "add", node.namespace)
            nodes.append(node)
            port = f"port{number}"
            ip("-n", switch, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", node.namespace)
            ip("-n", switch, "link", "set", port, "master", "br0", "up")
            ip("-n", node.namespace, "address", "add", f"{node.address}/24", "dev", "eth0")
            ip("-n", node.namespace, "link", "set", "lo", "up")
            node.set_link("up")
        yield nodes
    finally:
        for node in nodes:
            while node.processes():  # Every process in the namespace was started by this test.
                node.signal_all(signal.SIGKILL)
                time.sleep(0.05)
            ip("netns", "delete", node.namespace)
        ip("netns", "delete", switch)


def torchrun(node, count, *arguments, ranks=1, options=(), **keywords):
    """Start the command that docs/cluster.md gives, on one node."""
    flags = [f"--nnodes={count}", f"--nproc-per-node={ranks}", *options]
    if not any(option.startswith("--rdzv") for option in options):
        flags += [f"--node-rank={node.number}", "--master-addr=node0", "--master-port=29400"]
    return node.start(sys.executable, "-m", "torch.distributed.run", *flags, *arguments, **keywords)


def steps_logged(run):
    metrics = Path(run, "metrics.jsonl")
    return metrics.read_text().count("\n") if metrics.exists() else 0
