"""Predictions of how long a step takes, from the schedule and the times of the step's parts.

A GPU is one resource. Without CUDA MPS its engines and its update take turns, and every micro-batch waits for the
rank with the longest response, so a step takes the sum of its parts however the device is shared. Only a split runs
them at once, on different GPUs.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from statistics import fmean
from typing import NamedTuple

from tango_fast.algorithm.schedule import plan_step, steps_served, version_at
from tango_fast.config.schema import Config, Role, Sharing
from tango_fast.plan import PHASES, Component
from tango_fast.planning import timing
from tango_fast.planning.role import PlacedRole
from tango_fast.planning.timing import RolloutPhase, UpdateTime
from tango_fast.records import StepPlan

_GRADING_SECONDS = 0.1  # A step's last grade is assumed to come this long after its last solution.
# Decoding is bound by memory and the update by arithmetic. So when two components compute at once, this share of the
# shorter one's time is assumed to be saved.
_OVERLAP = 1 / 3
_TAIL_OVERLAP = 1 / 6  # This applies instead where the update can begin only as the last solutions end.
_CONCURRENT_PAIRS = (("generator", "verifier"), ("verifier", "trainer"), ("generator", "trainer"))
# This share of the groups that have only outcome rewards is assumed to have equal rewards, and so no advantages.
# Skipping such groups cut GRESO's sampling by up to 2.4 times on Qwen2.5-Math (arXiv 2506.02177), which takes a share
# of 58% or more.
NO_SIGNAL_SHARE = 0.5
_MAX_WALKED_STEPS = 2000  # A longer run is assumed to go on as its first steps do.


class StepKind(NamedTuple):
    """The role that a step trains, and the rollout phases that begin in it. These may also serve later steps."""

    role: Role
    solving: RolloutPhase | None
    verifying: RolloutPhase | None


class Workload(NamedTuple):
    """What a run samples and trains on, whatever its hardware.

    Attributes:
        rollouts: For each pair of an engine and a trained role, how many rollout phases of each size the engine runs
            for one step of that role, on average. A phase is charged to the steps it serves by their requests.
        step_kinds: How often each kind of step occurs, among the steps that were walked.
        steps: How many steps train each role in the entire run.
        trained_share: The share of each role's groups that `algorithm.zero_advantage_share` leaves to train on.
    """

    rollouts: Mapping[tuple[Role, Role], Mapping[RolloutPhase, float]]
    step_kinds: Mapping[StepKind, int]
    steps: Mapping[Role, int]
    trained_share: Mapping[Role, float]


def count_workload(config: Config) -> Workload:
    """Walk the schedule of an RL run, and count its steps and its rollout phases."""
    last_step = min(config.run.steps, _MAX_WALKED_STEPS)
    plans = {step: plan_step(config, step) for step in range(1, last_step + 1)}
    walked_steps = Counter(plan.role for plan in plans.values())
    rollouts: dict[tuple[Role, Role], dict[RolloutPhase, float]] = {}
    step_kinds = Counter[StepKind]()
    last_started = dict.fromkeys(config.roles, 0)  # Each engine has begun to sample for the steps up to this one.
    versions: dict[Role, int] = {}  # Each engine last sampled with this version of its weights.
    for step, plan in plans.items():
        started: dict[Role, RolloutPhase] = {}
        for engine in config.sampled_roles:
            if last_started[engine] >= step or (engine == "verifier" and not plan.verifications):
                continue
            version = version_at(config, engine, step)
            end = steps_served(config, engine, version, step)[-1]
            last_started[engine] = min(end, last_started["generator"] if engine == "verifier" else last_step)
            served = [plans[number] for number in range(step, last_started[engine] + 1)]
            prompts, requests = zip(*(_count_requests(config, engine, later) for later in served), strict=True)
            phase = RolloutPhase(sum(prompts), sum(requests), syncs_weights=versions.get(engine) != version)
            started[engine] = phase
            versions[engine] = version
            for later, count in zip(served, requests, strict=True):
                charged = rollouts.setdefault((engine, later.role), {})
                charged[phase] = charged.get(phase, 0) + count / phase.requests / walked_steps[later.role]
        step_kinds[StepKind(plan.role, started.get("generator"), started.get("verifier"))] += 1
    steps = {role: version_at(config, role, config.run.steps + 1) for role in config.roles}
    trained_share = {role: _trained_share(config, role, plans.values()) for role in config.roles}
    return Workload(rollouts, step_kinds, steps, trained_share)


def _trained_share(config: Config, role: Role, plans: Iterable[StepPlan]) -> float:
    """Return the share of a role's groups that is trained on, after some without advantages have been skipped.

    A group that has step rewards, or scores from a reward model, is assumed to have advantages.
    """
    if config.scorer.is_reward_model:
        return 1.0
    algorithm = config.algorithm
    verified = [algorithm.verify_share if plan.verifications else 0 for plan in plans if plan.role == "generator"]
    outcome_only = 1 - fmean(verified or [0]) if role == "generator" else 1
    return 1 - NO_SIGNAL_SHARE * outcome_only * (1 - algorithm.zero_advantage_share)


def _count_requests(config: Config, engine: Role, plan: StepPlan) -> tuple[int, int]:
    """Return how many prompts and how many requests a step sends to one role's engines."""
    problems = config.algorithm.problems
    if engine == "generator":
        return problems, problems * plan.solutions
    share = config.algorithm.verify_share if plan.role == "generator" else 1
    prompts = math.ceil(problems * plan.solutions * share) if plan.verifications else 0
    return prompts, prompts * plan.verifications


class StepTimer:
    """A predictor of step times for one layout of the ranks.

    It caches the time of each rollout phase, since the search asks for it often. In its methods, `caches` gives the
    bytes of each engine's KV cache.
    """

    def __init__(self, roles: Mapping[Role, PlacedRole], workload: Workload) -> None:
        self._roles = roles
        self._workload = workload
        any_role = next(iter(roles.values()))
        self._config = any_role.config
        self._hardware = any_role.hardware
        self._split = any_role.split
        self._wake_and_sleep = {name: timing.wake_seconds(role) + timing.SLEEP_SECONDS for name, role in roles.items()}
        self._rollout_time = cache(lambda engine, size, phase: timing.rollout_time(roles[engine], size, phase))

    def mean_seconds(
        self, caches: Mapping[Role, float], sharing: Sharing, updates: Mapping[Role, UpdateTime]
    ) -> dict[Role, float]:
        """Return the mean duration of each role's steps over the run.

        Under a split, the colocated times of all roles are scaled by one factor, so that their total is the split's.
        """
        means = {role: self._colocated_seconds(role, caches, sharing, update.total) for role, update in updates.items()}
        if not self._split:
            return means
        kinds = self._workload.step_kinds.items()
        colocated = sum(count * means[step.role] for step, count in kinds)
        split = sum(count * self._split_seconds(step, caches, updates[step.role]) for step, count in kinds)
        return {role: mean * split / colocated for role, mean in means.items()}

    def _colocated_seconds(self, role: Role, caches: Mapping[Role, float], sharing: Sharing, update: float) -> float:
        """Return the mean duration of a role's step, when every device runs all the engines and the update."""
        parts: dict[Component, float] = {"trainer": update}
        waiting = _GRADING_SECONDS if sharing == "none" else 0.0  # With sharing, the update begins before the grades.
        for engine in caches:
            stays_awake = all(engine in components for components in PHASES[sharing])
            parts[engine] = 0.0
            for phase, count in self._workload.rollouts.get((engine, role), {}).items():
                parts[engine] += count * self._rollout_time(engine, caches[engine], phase).total
                if phase.syncs_weights or not stays_awake:
                    waiting += count * self._wake_and_sleep[engine]
        return waiting + sum(parts.values()) - (self._overlap(parts, sharing) if self._hardware.concurrent else 0)

    def _overlap(self, parts: Mapping[Component, float], sharing: Sharing) -> float:
        """Return the seconds that are saved when the components that share a device compute at once."""
        saved = 0.0
        for pair in _CONCURRENT_PAIRS:
            if set(pair) <= parts.keys() and any(set(pair) <= components for components in PHASES[sharing]):
                tail_only = pair == ("generator", "trainer") and not self._config.schedule.async_staleness
                shorter = min(seconds for component, seconds in parts.items() if component in pair)
                saved += shorter * (_TAIL_OVERLAP if tail_only else _OVERLAP)
        return saved

    def _split_seconds(self, step: StepKind, caches: Mapping[Role, float], update: UpdateTime) -> float:
        """Return the duration of a step when half of the ranks solve and the other half verifies.

        Once the solving ranks have finished, they train on the groups whose verifications are complete.
        """
        solved_at = 0.0
        handed_over_at = 0.0  # The median solution reaches its verifier at this time.
        if step.solving:
            solving = self._rollout_time("generator", caches["generator"], step.solving)
            solved_at = self._wake_and_sleep["generator"] + solving.total
            handed_over_at = solving.median
        if not step.verifying:
            return solved_at + _GRADING_SECONDS + update.total
        verifier = self._roles["verifier"]
        verifying = self._rollout_time("verifier", caches["verifier"], step.verifying)
        began_at = self._wake_and_sleep["verifier"] + handed_over_at
        # The last solution is verified in a batch that is nearly empty.
        last_verification = verifier.lengths.response * timing.seconds_per_token(verifier, 1, verifier.lengths.prompt)
        verified_at = max(began_at + verifying.total, solved_at + last_verification)
        head_start = verified_at - max(solved_at, began_at + verifying.median)
        done_early = head_start * self._roles["generator"].sampling_ranks / self._hardware.ranks
        return verified_at + update.total - min(update.overlappable, done_early)
