"""What the planner has decided for a run: which rank does what, who shares a device, and each role's sizes.

A Config is what the user asked for, with "auto" wherever the choice was left open. A Plan has no open choice.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tango_fast.config.schema import Offload, Role, Sharing

Component = Literal["generator", "verifier", "trainer"]  # the two engines, and an update's working memory
# For each memory.sharing, the sets of components that may hold a device together.
PHASES: dict[Sharing, tuple[set[Component], ...]] = {
    "none": ({"generator"}, {"verifier"}, {"trainer"}),
    "verifier": ({"generator"}, {"verifier", "trainer"}),
    "engines": ({"generator", "verifier"}, {"verifier", "trainer"}),
    "all": ({"generator", "verifier", "trainer"},),
}


@dataclass(frozen=True)
class RolePlan:
    micro_batch_tokens: int = 0  # 0 where the role only samples
    recompute_layers: int = 0
    cache_gib: float = 0.0  # 0 where it has no engine
    live_requests: int = 0


@dataclass(frozen=True)
class Plan:
    ranks: int
    shard_ranks: int  # that share one copy of a model
    split: bool = False  # half the ranks solve, and half verify
    sharing: Sharing = "none"
    offload: Offload = "none"
    roles: Mapping[Role, RolePlan] = field(default_factory=dict, hash=False)

    @property
    def settings(self) -> dict[str, object]:
        """The overrides that would ask for this plan."""
        settings: dict[str, object] = {
            "memory.sharing": self.sharing,
            "memory.offload": self.offload,
            "schedule.split": self.split,
            "memory.shard_ranks": self.shard_ranks,
            "engine.max_sequences": max((each.live_requests for each in self.roles.values()), default=0),
        }
        for role, each in self.roles.items():
            if each.micro_batch_tokens:
                settings[f"{role}.micro_batch_tokens"] = each.micro_batch_tokens
                settings[f"{role}.recompute_layers"] = each.recompute_layers
            if each.cache_gib:
                settings[f"{role}.cache_gib"] = each.cache_gib
        return settings

    def phases_with(self, components: Collection[Component], training: bool = False) -> list[set[Component]]:
        return [
            phase
            for phase in PHASES[self.sharing]
            if phase.issuperset(components) and ("trainer" in phase or not training)
        ]

    def samplers(self, role: Role) -> range:
        """The ranks that sample for the role. A half is whole shard groups, so no collective waits for the other."""
        if not self.split:
            return range(self.ranks)
        middle = self.ranks // self.shard_ranks // 2 * self.shard_ranks
        return range(middle) if role == "generator" else range(middle, self.ranks)

    def rank_for(self, role: Role, problem: int) -> int:
        """A problem's requests for a role all go to one rank, whose prefix cache then hits."""
        ranks = self.samplers(role)
        return ranks[problem % len(ranks)]
