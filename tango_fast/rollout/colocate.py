"""The one owner of a rank's device: which engines are awake, and whose training state is resident.

The planner has checked that every set of components in `PHASES[memory.sharing]` fits. This class lets
no other set happen. A shard group calls it with the same arguments, since waking gathers weights.
"""

from collections.abc import Callable, Collection, Mapping

import torch

from tango_fast.config.schema import Role
from tango_fast.engines.client import Engine
from tango_fast.plan import Component, Plan
from tango_fast.runtime.devices import synchronize
from tango_fast.runtime.distributed import World
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy


class Colocator:
    """`busy` is always the roles whose engines have requests, here or on a peer, and so cannot sleep."""

    def __init__(
        self,
        plan: Plan,
        world: World,
        engines: Mapping[Role, Engine],  # asleep
        load: Callable[[Role], Policy],
        trace: Trace,
    ) -> None:
        self._plan = plan
        self._world = world
        self._engines = engines
        self._trace = trace
        self.awake: dict[Role, int] = {}  # the version of the weights that each holds
        self._threads: dict[Role, int] = {}  # of the engines that are not paused
        self._resident: Role | None = None
        self.training = False
        self.policies: dict[Role, Policy] = {}
        for role in plan.roles:
            self.policies[role] = load(role)
            if self._plan.offload == "idle_role":  # before the next one loads
                self.policies[role].offload()

    def release_update(self) -> None:
        self.training = False

    def prefetch(self, role: Role) -> None:
        """The next update is this role's. Its state arrives while the engines decode."""
        if self._plan.offload == "idle_role" and role != self._resident:
            with self._trace.span("offload"):
                if self._resident:
                    self.policies[self._resident].offload()
                torch.cuda.empty_cache()
                self.policies[role].offloader.fetch()
        self._resident = role

    def make_resident(self, role: Role) -> None:
        """The role computes next."""
        self.prefetch(role)
        self.policies[role].offloader.wait()

    def wake(self, role: Role, version: int, busy: Collection[Role]) -> None:
        """Have the engine hold the current weights. If they are new it waits for `run`."""
        if self.awake.get(role) == version:
            return
        self._make_room(role, busy)
        if role in self.awake:
            self.sleep(role)
        with self._trace.span(f"wake {role}"):
            torch.cuda.empty_cache()  # an engine is another process, and cannot use what we cache
            self._engines[role].wake(self.policies[role].weights(self._world.compute.dtype), version)
            torch.cuda.empty_cache()
        self.awake[role] = version

    def sleep(self, role: Role) -> None:
        """Put an idle engine to sleep, which also empties its prefix cache."""
        with self._trace.span(f"sleep {role}"):
            self._threads.pop(role, None)
            for other in self._threads:  # vLLM asserts that free memory rose, so all else must stand still
                self._engines[other].pause()
            synchronize(self._world.compute.device)
            self._engines[role].sleep()
            del self.awake[role]
            for other, threads in self._threads.items():
                self._engines[other].resume(threads)

    def reserve_for_update(self, busy: Collection[Role]) -> None:
        """Make room for the update. It keeps that room until `release_update`."""
        if not self.training:
            self._make_room("trainer", busy)
            if self._resident:
                self.policies[self._resident].offloader.wait()
            self.training = True

    def run(self, busy: Collection[Role], with_trainer: bool = False) -> None:
        """Let the busy engines decode. On a CPU, those that are working share the cores."""
        threads = max(1, self._world.cores // max(1, len(busy) + with_trainer))
        torch.set_num_threads(threads if with_trainer else self._world.cores)
        for role in busy:
            if self._threads.get(role) != threads:
                self._engines[role].resume(threads)
                self._threads[role] = threads

    def _make_room(self, component: Component, busy: Collection[Role]) -> None:
        phases = self._plan.phases_with([component, *busy], self.training)
        kept = max(phases, key=lambda phase: len(phase & self.awake.keys()))
        for role in [role for role in self.awake if role not in kept]:
            self.sleep(role)
