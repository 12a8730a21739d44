"""What the planner has decided for a run: which rank does what, who shares a device, and each role's sizes.

A Config is what the user asked for, with "auto" wherever the choice was left open. A Plan has no open choice.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tango_fast.config.schema import Offload, Role, Sharing

# A component takes up memory on a device. It is one of the two engines, or the working memory of an update.
Component = Literal["generator", "verifier", "trainer"]
# For each value of `memory.sharing`, these are the phases: the sets of components that may hold a device together.
PHASES: dict[Sharing, tuple[set[Component], ...]] = {
    "none": ({"generator"}, {"verifier"}, {"trainer"}),
    "verifier": ({"generator"}, {"verifier", "trainer"}),
    "engines": ({"generator", "verifier"}, {"verifier", "trainer"}),
    "all": ({"generator", "verifier", "trainer"},),
}


@dataclass(frozen=True)
class RolePlan:
    """The sizes that the planner has chosen for one role's update and engine."""

    micro_batch_tokens: int = 0  # This is 0 if the role only samples.
    recompute_layers: int = 0
    cache_gib: float = 0.0  # This is the size of the KV cache on each device, or 0 if the role has no engine.
    live_requests: int = 0  # The engine runs at most this many requests at once.


@dataclass(frozen=True)
class Plan:
    """The layout of a run on its ranks, and the sizes of each role."""

    ranks: int
    shard_ranks: int  # This many ranks form a shard group, which holds one copy of a model.
    split: bool = False  # Under a split, half of the ranks solve and the other half verifies.
    sharing: Sharing = "none"
    offload: Offload = "none"
    roles: Mapping[Role, RolePlan] = field(default_factory=dict, hash=False)
    tensor_parallel: int = 1  # Each engine spans the devices of this many consecutive ranks, and the first leads it.

    @property
    def settings(self) -> dict[str, object]:
        """Return the config overrides that would ask for this plan."""
        settings: dict[str, object] = {
            "memory.sharing": self.sharing,
            "memory.offload": self.offload,
            "schedule.split": self.split,
            "memory.shard_ranks": self.shard_ranks,
            "engine.tensor_parallel": self.tensor_parallel,
            "engine.max_sequences": max((role_plan.live_requests for role_plan in self.roles.values()), default=0),
        }
        for role, role_plan in self.roles.items():
            if role_plan.micro_batch_tokens:
                settings[f"{role}.micro_batch_tokens"] = role_plan.micro_batch_tokens
                settings[f"{role}.recompute_layers"] = role_plan.recompute_layers
            if role_plan.cache_gib:
                settings[f"{role}.cache_gib"] = role_plan.cache_gib
        return settings

    def phases_with(self, components: Collection[Component], training: bool = False) -> list[set[Component]]:
        """Return the phases in which all these components may hold a device, and the trainer too if `training`."""
        needed = {*components, "trainer"} if training else components
        return [phase for phase in PHASES[self.sharing] if phase.issuperset(needed)]

    def sampling_ranks(self, role: Role) -> range:
        """Return the ranks whose devices sample for a role.

        Each half of a split consists of complete shard groups, so no collective in one half waits for the other.
        """
        if not self.split:
            return range(self.ranks)
        middle = self.ranks // self.shard_ranks // 2 * self.shard_ranks
        return range(middle) if role == "generator" else range(middle, self.ranks)

    def leaders(self, role: Role) -> range:
        """Return the ranks that lead an engine of this role, and so make its requests."""
        return self.sampling_ranks(role)[:: self.tensor_parallel]

    def rank_for(self, role: Role, problem: int) -> int:
        """Return the rank that gets all of a problem's requests for a role, so that its prefix cache hits."""
        leaders = self.leaders(role)
        return leaders[problem % len(leaders)]
