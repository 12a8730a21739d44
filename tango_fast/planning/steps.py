"""A step's predicted seconds, from those of its parts.

A GPU is one resource. Without CUDA MPS its engines and its update take turns, and every micro-batch waits for the
rank with the longest response, so a step takes the sum of its parts whoever shares the device. Only a split runs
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
from tango_fast.planning.memory import Footprint
from tango_fast.planning.timing import Decoding, Updating, Wake
from tango_fast.records import StepPlan

_GRADING = 0.1  # assumed seconds from a step's last solution to its last grade
# Assumed of two parts that compute at once: decoding is bound by memory and the update by arithmetic.
_HIDDEN = 1 / 3  # of the shorter
_HIDDEN_BY_A_TAIL = 1 / 6  # where the update can begin only as the solutions end
_CONCURRENT_PAIRS = (("generator", "verifier"), ("verifier", "trainer"), ("generator", "trainer"))
# Of groups judged by outcomes alone, those whose rewards are all equal. Skipping them cut GRESO's sampling by up to
# 2.4 times on Qwen2.5-Math (arXiv 2506.02177), which takes 58% or more.
NO_SIGNAL = 0.5
_STEPS_WALKED = 2000  # a longer run goes on as these do


class Step(NamedTuple):
    """The wakes that begin in one step. They may also serve later steps."""

    trains: Role
    solving: Wake | None
    verifying: Wake | None


class Workload(NamedTuple):
    # By (engine, the role whose step uses the samples): how many of each wake one such step pays for.
    wakes: Mapping[tuple[Role, Role], Mapping[Wake, float]]
    walked: Mapping[Step, int]  # how often each kind of step came
    steps: Mapping[Role, int]  # in the whole run
    trained: Mapping[Role, float]  # the share of its groups, under `algorithm.zero_advantage_share`


def workload(config: Config) -> Workload:
    """Found by walking the schedule as the scheduler does. A wake is charged to its steps by their requests."""
    last = min(config.run.steps, _STEPS_WALKED)
    plans = {step: plan_step(config, step) for step in range(1, last + 1)}
    trained = Counter(plan.role for plan in plans.values())
    wakes: dict[tuple[Role, Role], dict[Wake, float]] = {}
    walked = Counter[Step]()
    handed = dict.fromkeys(config.roles, 0)  # the last step that each engine has begun
    held: dict[Role, int] = {}  # the version of its weights
    for step, plan in plans.items():
        begun: dict[Role, Wake] = {}
        for engine in config.sampled_roles:
            if handed[engine] >= step or not _asked(config, engine, plan)[1]:
                continue
            version = version_at(config, engine, step)
            end = steps_served(config, engine, version, step)[-1]
            handed[engine] = min(end, handed["generator"] if engine == "verifier" else last)
            served = {each: _asked(config, engine, plans[each]) for each in range(step, handed[engine] + 1)}
            prompts, requests = map(sum, zip(*served.values(), strict=True))
            wake = Wake(prompts, requests, synced=held.get(engine) != version)
            begun[engine] = wake
            held[engine] = version
            for each, (_, own) in served.items():
                charged = wakes.setdefault((engine, plans[each].role), {})
                charged[wake] = charged.get(wake, 0) + own / requests / trained[plans[each].role]
        walked[Step(plan.role, begun.get("generator"), begun.get("verifier"))] += 1
    steps = {role: version_at(config, role, config.run.steps + 1) for role in config.roles}
    return Workload(wakes, walked, steps, {role: _trained(config, role, plans.values()) for role in config.roles})


def _trained(config: Config, role: Role, plans: Iterable[StepPlan]) -> float:
    """A generator's group that has step rewards, or a reward model's, is taken to have a signal."""
    algorithm = config.algorithm
    judged = [bool(plan.verifications) * algorithm.verify_share for plan in plans if plan.role == "generator"]
    on_outcomes_alone = 1 - fmean(judged or [0]) * (role == "generator")
    return 1 - NO_SIGNAL * on_outcomes_alone * (not config.scorer.rates) * (1 - algorithm.zero_advantage_share)


def _asked(config: Config, engine: Role, plan: StepPlan) -> tuple[int, int]:
    """A step's prompts and requests."""
    problems = config.algorithm.problems
    if engine == "generator":
        return problems, problems * plan.solutions
    share = config.algorithm.verify_share if plan.role == "generator" else 1
    prompts = math.ceil(problems * plan.solutions * share) if plan.verifications else 0
    return prompts, prompts * plan.verifications


class StepTimer:
    """For one layout of the ranks. It remembers each wake's time, since the search asks for it often."""

    def __init__(self, roles: Mapping[Role, Footprint], work: Workload) -> None:
        self._roles = roles
        self._work = work
        any_role = next(iter(roles.values()))
        self._config = any_role.config
        self._hardware = any_role.hardware
        self._splits = any_role.split
        self._waking = {name: timing.waking(role) + timing.SLEEP for name, role in roles.items()}
        self._decoding = cache(self._decode)

    def seconds(
        self, caches: Mapping[Role, float], sharing: Sharing, updates: Mapping[Role, Updating]
    ) -> dict[Role, float]:
        """The mean over the run of each role's steps."""
        means = {role: self._in_turn(role, caches, sharing, update.seconds) for role, update in updates.items()}
        if not self._splits:
            return means
        walked = self._work.walked.items()
        in_turn = sum(count * means[step.trains] for step, count in walked)
        split = sum(count * self._split(step, caches, updates[step.trains]) for step, count in walked)
        return {role: mean * split / in_turn for role, mean in means.items()}

    def _decode(self, engine: Role, size: float, wake: Wake) -> Decoding:
        return timing.decoding(self._roles[engine], size, wake)

    def _in_turn(self, trains: Role, caches: Mapping[Role, float], sharing: Sharing, updating: float) -> float:
        parts: dict[Component, float] = {"trainer": updating}
        seconds = _GRADING if sharing == "none" else 0.0  # otherwise the update has begun by then
        for engine in caches:
            stays_awake = all(engine in phase for phase in PHASES[sharing])
            parts[engine] = 0.0
            for wake, share in self._work.wakes.get((engine, trains), {}).items():
                parts[engine] += share * self._decoding(engine, caches[engine], wake).seconds
                if wake.synced or not stays_awake:
                    seconds += share * self._waking[engine]
        return seconds + sum(parts.values()) - (self._hidden(parts, sharing) if self._hardware.concurrent else 0)

    def _hidden(self, parts: Mapping[Component, float], sharing: Sharing) -> float:
        hidden = 0.0
        for pair in _CONCURRENT_PAIRS:
            if set(pair) <= parts.keys() and any(set(pair) <= phase for phase in PHASES[sharing]):
                only_the_tail = pair == ("generator", "trainer") and not self._config.schedule.async_staleness
                shorter = min(time for component, time in parts.items() if component in pair)
                hidden += shorter * (_HIDDEN_BY_A_TAIL if only_the_tail else _HIDDEN)
        return hidden

    def _split(self, step: Step, caches: Mapping[Role, float], update: Updating) -> float:
        """The halves are timed apart. Once the solvers are done they train, on groups as these become whole."""
        solved = 0.0
        handed_over = 0.0  # when the typical solution reaches its verifier
        if step.solving:
            solving = self._decoding("generator", caches["generator"], step.solving)
            solved = self._waking["generator"] + solving.seconds
            handed_over = solving.half
        if not step.verifying:
            return solved + _GRADING + update.seconds
        verifying = self._decoding("verifier", caches["verifier"], step.verifying)
        began = self._waking["verifier"] + handed_over
        verified = max(began + verifying.seconds, solved + self._last_verification)
        head_start = verified - max(solved, began + verifying.half)
        done_early = head_start * self._roles["generator"].samplers / self._hardware.ranks
        return verified + update.seconds - min(update.early, done_early)

    @property
    def _last_verification(self) -> float:
        """Of the last solution, in a batch that has thinned out."""
        verifier = self._roles["verifier"]
        return verifier.lengths.response * timing.decoding_token(verifier, 1, verifier.lengths.prompt)
