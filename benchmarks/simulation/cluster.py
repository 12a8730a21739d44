"""A simulated cluster: the real Trainer, Colocator, Rollout and Update of every rank, wired to the cost models."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.simulation.balancing import SharedBalance
from benchmarks.simulation.clock import Clock
from benchmarks.simulation.parts import Ledger, Network, VirtualEngine, VirtualLoop, VirtualPolicy
from benchmarks.workload import ScriptedSampler, parse_at_once
from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.algorithm.schedule import batch_rows
from tango_fast.commands.plan_scripted import PROBLEMS, LengthScript, ScriptedPrompter
from tango_fast.config.schema import Config, Role, RunConfig
from tango_fast.model.info import ModelInfo
from tango_fast.plan import Plan
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import Hardware
from tango_fast.planning.lengths import Lengths
from tango_fast.planning.role import PlacedRole
from tango_fast.records import Grade, ParsedSolution, Problem, StepResult
from tango_fast.rollout.colocate import Colocator
from tango_fast.rollout.episodes import RolloutWorkers, Sampler
from tango_fast.rollout.manager import RolloutManager
from tango_fast.rollout.step import Trainer
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import World
from tango_fast.runtime.trace import Trace
from tango_fast.scorers.base import Scorer
from tango_fast.scorers.verifier import VerifierScorer

GRADING_SECONDS = 0.02


@dataclass
class Rank:
    """One simulated rank's cost models, with the results and the virtual duration of its steps."""

    ledger: Ledger = field(default_factory=Ledger)
    engines: dict[Role, Any] = field(default_factory=dict)
    policies: dict[Role, Any] = field(default_factory=dict)
    results: list[StepResult] = field(default_factory=list)
    seconds: float = 0.0


class Cluster:
    """Runs a config's steps on simulated ranks.

    Without a `plan`, the planner makes one. Response lengths are drawn, unless a `script` gives them. `scale`
    multiplies the expected lengths of prompts and responses.
    """

    def __init__(
        self,
        config: Config,
        model_infos: Mapping[Role, ModelInfo],
        hardware: Hardware,
        scale: float = 1.0,
        script: LengthScript | None = None,
        plan: Plan | None = None,
    ) -> None:
        self._script = script
        self.config = config
        self.size = hardware.ranks
        self.clock = Clock()
        self._scale = scale
        self.plan = plan or make_plan(config, model_infos, hardware).plan
        planned = config.with_overrides(self.plan.settings)
        self.roles = {
            role: PlacedRole.in_plan(planned, role, model_infos[role], hardware, self.plan) for role in config.roles
        }
        self._network = Network(self.clock, range(self.size))
        shards = min(self.size, self.plan.shard_ranks)  # A single rank may stand in for a larger shard group.
        self._shard_groups = [Network(self.clock, range(n, n + shards)) for n in range(0, self.size, shards)]

    def grade(self, problem: Problem, response: ParsedSolution) -> Any:
        return self.clock.timer(GRADING_SECONDS, Grade(len(response.text) % 3 == 0))

    def run(self, limit: float = 1e5) -> list[Rank]:
        """Take every step on every rank, or raise `Deadlock` if that takes more than `limit` virtual seconds."""
        threads = torch.get_num_threads()
        self._ranks = self._make_ranks()
        try:
            with patch("tango_fast.trainer.update.balance_micro_batches", SharedBalance()):
                return self.clock.run([partial(self._rank, number) for number in range(self.size)], limit)
        finally:
            torch.set_num_threads(threads)

    def _make_ranks(self) -> list[Rank]:
        """Return the ranks with their engines, which are joined into groups of the plan's tensor parallel size."""
        ranks = [Rank(Ledger(self.roles["generator"].hardware.concurrent)) for _ in range(self.size)]
        size = self.plan.tensor_parallel
        for leader in range(0, self.size, size):
            members = range(leader, leader + size)
            network = Network(self.clock, members)
            for role, placed in self.roles.items():
                group = [VirtualEngine(self.clock, placed, ranks[number].ledger) for number in members]
                for number, engine in zip(members, group, strict=True):
                    ranks[number].engines[role] = engine
                    engine.group = group
                    if size > 1:
                        engine.barrier = partial(network.collective, number, f"{role} engine", None)
        return ranks

    def _rank(self, number: int) -> Rank:
        """Build one rank's trainer from cost models, and take all the steps. This runs on the rank's thread."""
        config = self.config
        clock = self.clock
        trace = Trace()
        rank = self._ranks[number]
        lengths = {r: Lengths._make(math.ceil(n * self._scale) for n in self.roles[r].lengths) for r in self.roles}
        collective = partial(self._network.collective, number)
        in_shard_group = partial(self._shard_groups[number // self.plan.shard_ranks].collective, number)
        world: Any = SimpleNamespace(rank=number, size=self.size, cores=1, gather=partial(collective, "gather"))
        world.compute = choose_compute(RunConfig(device="cpu"))
        world.sum = partial(World.sum, world)
        samplers: dict[Role, Sampler] = {}
        for role, placed in self.roles.items():
            prompter = ScriptedPrompter(lengths[role], lengths["generator"].unshared)
            length = lengths[role].sample
            samplers[role] = ScriptedSampler(placed.settings, prompter, rank.engines[role], length)
        if self._script:
            self._script.apply(samplers)

        def batch_at(step: int, refill: int) -> list[Any]:
            rows = batch_rows(config.run.seed + refill, step, config.algorithm.problems, len(PROBLEMS))
            return [PROBLEMS[row] for row in rows]

        colocator = Colocator(self.plan, world, rank.engines, trace)
        for role, placed in self.roles.items():
            rank.policies[role] = VirtualPolicy(clock, placed, rank.ledger, world, in_shard_group)
            colocator.add_policy(role, rank.policies[role])
        graders: Any = SimpleNamespace(grade=self.grade, parse=parse_at_once)
        workers = RolloutWorkers(samplers, graders, VirtualLoop(clock), batch_at)
        rollouts = RolloutManager(config, colocator, workers, trace)
        scorer = (VerifierScorer if config.verifier.enabled else Scorer)(config, ClassAverages())
        trainer = Trainer(config, rank.policies, rollouts, scorer, trace)
        began = clock.now
        for step in range(1, config.run.steps + 1):
            result = trainer.step(step)
            rank.results.append(result)
            rank.policies[result.plan.role].version += 1
            rank.policies[result.plan.role].release()
        rank.seconds = clock.now - began
        return rank
