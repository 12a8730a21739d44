"""Decides what holds a rank's GPU: which engines are awake, and whose training state is on the device.

The planner has checked that every set of components in `PHASES[memory.sharing]` fits in memory, and this class lets no
other set occur. All ranks of a shard group, and all that share an engine, must call it with the same arguments, since
waking gathers weights.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch

from tango_fast.config.schema import Role
from tango_fast.engines.shard import EngineShard
from tango_fast.plan import Component, Plan
from tango_fast.runtime.devices import synchronize
from tango_fast.runtime.distributed import World
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy


class Colocator:
    """Wakes and sleeps a rank's engines, and offloads the idle role's training state.

    In every method, `busy` is the roles whose engines have requests, here or on a peer, and so cannot sleep.
    """

    def __init__(self, plan: Plan, world: World, engines: Mapping[Role, EngineShard], trace: Trace) -> None:
        self.plan = plan
        self.world = world
        self.policies: dict[Role, Policy] = {}
        self.awake: dict[Role, int] = {}  # Each engine that is awake holds this version of its weights.
        self.training = False  # The update has its memory on the device.
        self._engines = engines  # They start asleep.
        self._trace = trace
        self._threads: dict[Role, int] = {}  # Each engine that is not paused has this many CPU threads.
        self._resident: Role | None = None

    def add_policy(self, role: Role, policy: Policy) -> None:
        """Take charge of a policy that has just been loaded. It may be offloaded, to make room for the next one."""
        self.policies[role] = policy
        if self.plan.offload == "idle_role":
            policy.offload()

    @contextmanager
    def training_on_device(self, role: Role) -> Iterator[None]:
        """Wait until the role's training state is on the device, and keep it there for the block.

        The end of the block also ends the reservation that `reserve_for_update` made, so the engines may wake again.
        """
        self.prefetch(role)
        self.policies[role].offloader.wait()
        yield
        self.training = False

    def prefetch(self, role: Role) -> None:
        """Start copying the role's training state to the device, in place of the other role's, while engines decode."""
        if self.plan.offload == "idle_role" and role != self._resident:
            with self._trace.span("offload", phase="offload"):
                if self._resident:
                    self.policies[self._resident].offload()
                torch.cuda.empty_cache()
                self.policies[role].offloader.fetch()
        self._resident = role

    def wake(self, role: Role, version: int, busy: Collection[Role]) -> None:
        """Load the current weights into the role's engine, unless it has them. It then waits for `resume_engines`."""
        if self.awake.get(role) == version:
            return
        self._make_room(role, busy)
        if role in self.awake:
            self.sleep(role)
        with self._trace.span(f"wake {role}", phase="wake"):
            torch.cuda.empty_cache()  # An engine is another process, and cannot use the memory that we cache.
            self._engines[role].wake(self.policies[role].weights(self.world.compute.dtype), version)
        self.awake[role] = version

    def sleep(self, role: Role) -> None:
        """Put an idle engine to sleep, which also empties its prefix cache."""
        with self._trace.span(f"sleep {role}", phase="sleep"):
            self._threads.pop(role, None)
            for other in self._threads:  # vLLM asserts that free memory rose, so nothing else may allocate.
                self._engines[other].pause()
            synchronize(self.world.compute.device)
            self._engines[role].sleep()
            del self.awake[role]
            for other, threads in self._threads.items():
                self._engines[other].resume(threads)

    def reserve_for_update(self, busy: Collection[Role]) -> None:
        """Make room for the update, which keeps that room until `training_on_device` ends."""
        if not self.training:
            self._make_room("trainer", busy)
            if self._resident:
                self.policies[self._resident].offloader.wait()
            self.training = True

    def resume_engines(self, busy: Collection[Role], with_trainer: bool = False) -> None:
        """Let the busy engines decode. On a CPU, those that are working share the cores."""
        threads = max(1, self.world.cores // max(1, len(busy) + with_trainer))
        torch.set_num_threads(threads if with_trainer else self.world.cores)
        for role in busy:
            if self._threads.get(role) != threads:
                self._engines[role].resume(threads)
                self._threads[role] = threads

    def _make_room(self, component: Component, busy: Collection[Role]) -> None:
        """Put to sleep as few idle engines as it takes for the component to fit on the device."""
        phases = self.plan.phases_with([component, *busy], self.training)
        kept = max(phases, key=lambda phase: len(phase & self.awake.keys()))
        for role in [role for role in self.awake if role not in kept]:
            self.sleep(role)
