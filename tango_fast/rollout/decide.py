"""What the ranks do next, as a pure function of their pooled reports. manager.py does it.

Ranks move in rounds, and each round begins with every rank's report. So all decide alike, and one with nothing of its
own still trains on the others' groups. Under a split the halves then do different things, each with collectives of
its own shard groups only.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tango_fast.algorithm.schedule import block_of, plan_step, steps_served, version_at
from tango_fast.config.schema import Config, Role
from tango_fast.plan import Plan
from tango_fast.records import FinishedEpisodes
from tango_fast.rollout.requests import RemoteRequest

# A rank with nothing new keeps the others waiting for this long, more in each round of a step.
_POLL_GROWTH = 0.0005
POLL_LIMIT = 0.1
# Once only grades are missing, a micro-batch waits this many rounds for them, since stragglers would cost another.
_ROUNDS_FOR_GRADES = 5

Accuracies = Mapping[int, float]  # of candidates for a batch, by their number


class Report(NamedTuple):
    arrived: FinishedEpisodes  # of the current step, since the last report
    busy: Mapping[int, set[Role]]  # by step, the engines that have its requests or may yet get some
    accuracies: Mapping[int, Accuracies | None]  # by step, once the rank has graded a round of candidates
    at_rest: bool  # in serial mode: no request is decoding, and no candidate is being graded
    awake: Mapping[Role, int]  # the version of the weights that each engine holds
    training: bool  # whether the update has its room on the device
    letters: Sequence[RemoteRequest] = ()


class Progress(NamedTuple):
    """All that is remembered from one round of a step to the next."""

    step: int
    missing: int  # episodes
    last_started: Mapping[Role, int]  # the last step that each engine has begun
    update_offset: int = 0  # as `plan_step` takes it
    rounds: int = 0
    idle_rounds: int = 0  # in a row, with no engine busy


class Filter(NamedTuple):
    """For these steps, keep enough candidates, or sample more."""

    accuracies: Mapping[int, Accuracies]


class Start(NamedTuple):
    """Wake the role's engine with this version of its weights, beside the busy ones, and give it these steps."""

    role: Role
    version: int
    steps: Sequence[int]
    busy: frozenset[Role]


class Score(NamedTuple):
    arrived: FinishedEpisodes


class TrainOrWait(NamedTuple):
    """A micro-batch on these ranks if enough groups are ready; otherwise a wait for news."""

    ranks: range
    busy: frozenset[Role]
    seconds: float


class Finish(NamedTuple):
    """Every episode has arrived, and every device is free for the rest of the update."""

    busy: frozenset[Role]


Action = Filter | Start | Score | TrainOrWait | Finish


def decide(config: Config, plan: Plan, progress: Progress, reports: Sequence[Report]) -> tuple[Progress, list[Action]]:
    step = progress.step
    arrived = FinishedEpisodes.pooled([report.arrived for report in reports])
    busy = busy_engines(reports)
    last_started = dict(progress.last_started)
    due = step + 1 if config.schedule.async_staleness else step  # engines must have begun up to this

    def unstarted(role: Role, last: int) -> list[int]:
        """The steps up to `last` that need the role's engine, and that it could begin."""
        last = min(last, last_started["generator"] if role == "verifier" else config.run.steps)
        steps = range(max(step, last_started[role] + 1), last + 1)
        plans = (plan_step(config, number, update_offset=progress.update_offset) for number in steps)
        return [planned.step for planned in plans if role == "generator" or planned.verifications]

    starts = []
    for role in last_started:
        version = version_at(config, role, step)
        waiting = unstarted(role, due)
        if waiting and _can_wake(plan, reports[0], role, version, busy):
            served = unstarted(role, steps_served(config, role, version, waiting[0])[-1])
            starts.append(Start(role, version, served, busy))
            last_started[role] = served[-1]
            busy |= {role}

    idle_rounds = 0 if busy else progress.idle_rounds + 1
    missing = progress.missing - len(arrived.episodes)
    progress = Progress(step, missing, last_started, progress.update_offset, progress.rounds + 1, idle_rounds)
    actions: list[Action] = [*filters(config, reports), *starts, Score(arrived)]
    free_ranks = _free_ranks(plan, busy)
    sampling = progress.missing or busy_engines(reports, block_of(config, step))
    if not sampling and len(free_ranks) == plan.ranks and not any(unstarted(role, due) for role in last_started):
        return progress, [*actions, Finish(busy)]
    awaits_grades = 0 < idle_rounds <= _ROUNDS_FOR_GRADES
    if awaits_grades or config.schedule.mode == "serial":
        free_ranks = range(0)
    seconds = POLL_LIMIT if awaits_grades else min(POLL_LIMIT, progress.rounds * _POLL_GROWTH)
    return progress, [*actions, TrainOrWait(free_ranks, busy, 0.0 if starts else seconds)]


def filters(config: Config, reports: Sequence[Report]) -> list[Filter]:
    """In serial mode a wake's steps ask for more candidates together, whichever was graded first."""
    if config.schedule.mode == "serial" and not all(report.at_rest for report in reports):
        return []
    pooled = {}
    for step in reports[0].accuracies:
        graded = [report.accuracies[step] for report in reports]
        if None not in graded:
            pooled[step] = {number: value for rank in graded if rank for number, value in rank.items()}
    return [Filter(pooled)] if pooled else []


def busy_engines(reports: Sequence[Report], steps: range | None = None) -> frozenset[Role]:
    """Those that have requests on any rank, of these steps or of any."""
    by_step = [each for report in reports for each in report.busy.items()]
    return frozenset(role for step, roles in by_step if steps is None or step in steps for role in roles)


def _can_wake(plan: Plan, device: Report, role: Role, version: int, busy: frozenset[Role]) -> bool:
    if plan.split:  # its step begins with every device idle, and each engine has its devices to itself
        return True
    if role in busy:  # it takes new weights only when it has finished
        return device.awake.get(role) == version
    return bool(plan.phases_with([role, *busy], device.training))


def _free_ranks(plan: Plan, busy: frozenset[Role]) -> range:
    """Those whose devices have room for a micro-batch."""
    if not plan.split:
        return range(plan.ranks if plan.phases_with(busy, training=True) else 0)
    middle = plan.samplers("verifier").start
    return range(middle if "generator" in busy else 0, middle if "verifier" in busy else plan.ranks)
