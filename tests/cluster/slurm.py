"""A real Slurm cluster on the nodes of nodes.py. The controller and munge run on the first."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from nodes import wait_until
from support import ROOT

_CONFIG = """
ClusterName=tango
SlurmctldHost=node0({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=grace Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    """Starts Slurm's daemons, which end with the nodes, and submits and watches one job."""

    def __init__(self, nodes, work, folder):
        """Start the daemons with their files in `folder`, whose path must be short. Jobs are submitted from `work`."""
        for program in ("slurmctld", "slurmd", "sbatch", "munged"):
            if not shutil.which(program):
                pytest.skip(f"{program} is missing: install Debian's slurm-wlm and munge")
        self.nodes = nodes
        self.log = work / "job.log"
        self._work = work
        self._env = {"SLURM_CONF": folder / "slurm.conf", "TANGO_PYTHON": sys.executable}
        lines = (f"NodeName={node.name} NodeAddr={node.address} CPUs=2 RealMemory=8000" for node in nodes)
        config = _CONFIG.format(address=nodes[0].address, folder=folder, nodes="\n".join(lines))
        (folder / "slurm.conf").write_text(config)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unlike v2, it then leaves cgroups alone.
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        nodes[0].start("munged", "-F", "-f", *(f"--{option}={folder}/munge.{end}" for option, end in files.items()))
        wait_until((folder / "munge.socket").exists, 10, nodes[0].output)
        nodes[0].start("slurmctld", "-D", "-c", **self._env)
        for node in nodes:
            node.start("slurmd", "-D", "-N", node.name, **self._env)
        wait_until(
            lambda: self.run("sinfo", "-h", "-N", "-plow", "-o%t").split() == ["idle"] * len(nodes), 60, self.explain
        )

    def run(self, *words, **env):
        node = self.nodes[0]
        env = node.environment(**self._env, **env)
        return subprocess.run(node.command(*words), env=env, cwd=self._work, capture_output=True, text=True).stdout

    def submit(self, *arguments, options=(), **env):
        """Submit the shipped script as it is, with one CPU rank on each node."""
        size = f"--nodes={len(self.nodes)}", "--ntasks-per-node=1", "--gpus-per-node=0", f"--output={self.log}"
        script = ROOT / "configs/paper.sbatch"
        self.job = self.run("sbatch", "--parsable", *size, *options, script, *arguments, **env).strip()
        assert self.job, self.explain()

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", self.job))[1]

    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def explain(self):
        return "\n".join([*(node.output()[-1500:] for node in self.nodes), self.output()])

    def outcome(self, seconds=240):
        """Wait for the job's end, and return its state, its exit status and how often it was requeued."""
        ended = "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"
        wait_until(lambda: self.field("JobState") in ended, seconds, self.explain)
        return self.field("JobState"), int(self.field("ExitCode").split(":")[0]), int(self.field("Restarts"))
