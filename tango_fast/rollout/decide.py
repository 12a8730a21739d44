"""Decides what the ranks do next, as a pure function of their reports. manager.py carries the decision out.

The ranks move in rounds, and each round begins by gathering every rank's report. So all ranks decide alike, and one
that has no groups of its own still trains on the others'. Under `schedule.split` the two halves then do different
things, each with collectives of its own shard groups only.

An engine is "busy" while any rank has requests for it, or may yet make some. It cannot sleep until then.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tango_fast.algorithm.schedule import block_of, plan_step, steps_served, version_at
from tango_fast.config.schema import Config, Role
from tango_fast.plan import Plan
from tango_fast.records import FinishedEpisodes
from tango_fast.rollout.requests import RemoteRequest

# A rank with nothing new waits for its engines before the next round, for this much longer in each round of a step.
_POLL_GROWTH_SECONDS = 0.0005
MAX_POLL_SECONDS = 0.1
# Once only grades are missing, a micro-batch waits this many rounds for them, since stragglers would cost another.
_ROUNDS_FOR_GRADES = 5

Accuracies = Mapping[int, float]  # The accuracy of each candidate problem for a filtered batch, by its number.


class Report(NamedTuple):
    """What one rank tells the others at the start of a round."""

    finished: FinishedEpisodes  # These episodes of the current step have finished since the last report.
    busy: Mapping[int, set[Role]]  # For each step, these engines have its requests or may yet get some.
    accuracies: Mapping[int, Accuracies | None]  # A step has these once the rank has graded its candidates.
    is_idle: bool  # In serial mode, no request is decoding and no candidate is being graded.
    awake: Mapping[Role, int]  # Each engine that is awake holds this version of its weights.
    training: bool  # The update has its memory on the device.
    remote_requests: Sequence[RemoteRequest] = ()


class Progress(NamedTuple):
    """All the state that is carried from one round of a step to the next."""

    step: int
    missing_episodes: int
    last_started: Mapping[Role, int]  # Each engine has been given the requests of the steps up to this one.
    update_offset: int = 0  # See `plan_step`.
    rounds: int = 0
    idle_rounds: int = 0  # No engine has been busy for this many rounds in a row.


class EngineStart(NamedTuple):
    """An order to wake a role's engine with this version of its weights, and to give it these steps' requests."""

    role: Role
    version: int
    steps: Sequence[int]
    busy: frozenset[Role]  # These engines must stay awake meanwhile.


class Decision(NamedTuple):
    """What happens in one round."""

    to_filter: Mapping[int, Accuracies]  # For these steps, keep enough candidates or sample more.
    starts: Sequence[EngineStart]
    finished: FinishedEpisodes  # These are every rank's newly finished episodes.
    busy: frozenset[Role]
    free_ranks: range = range(0)  # These ranks may run a micro-batch in this round.
    wait_seconds: float = 0.0  # If no micro-batch runs, a rank waits at most this long for more episodes.
    is_last: bool = False  # Every episode has finished. The rest of the update follows this round, on all ranks.


def decide(config: Config, placement: Plan, progress: Progress, reports: Sequence[Report]) -> tuple[Progress, Decision]:
    """Return the progress after this round, and what every rank is to do in it."""
    finished = FinishedEpisodes.merge([report.finished for report in reports])
    starts, progress = _engines_to_start(config, placement, progress, reports)
    busy = busy_engines(reports) | {start.role for start in starts}
    progress = progress._replace(
        missing_episodes=progress.missing_episodes - len(finished.episodes),
        rounds=progress.rounds + 1,
        idle_rounds=0 if busy else progress.idle_rounds + 1,
    )
    decision = Decision(batches_to_filter(config, reports), starts, finished, busy)

    free_ranks = _free_ranks(placement, busy)
    is_sampling = progress.missing_episodes or busy_engines(reports, block_of(config, progress.step))
    has_unstarted = any(_due_steps(config, progress, role) for role in progress.last_started)
    if not is_sampling and not has_unstarted and len(free_ranks) == placement.ranks:
        return progress, decision._replace(is_last=True)
    awaits_grades = 0 < progress.idle_rounds <= _ROUNDS_FOR_GRADES
    if awaits_grades or config.schedule.mode == "serial":
        free_ranks = range(0)
    seconds = MAX_POLL_SECONDS if awaits_grades else min(MAX_POLL_SECONDS, progress.rounds * _POLL_GROWTH_SECONDS)
    return progress, decision._replace(free_ranks=free_ranks, wait_seconds=0.0 if starts else seconds)


def _engines_to_start(
    config: Config, placement: Plan, progress: Progress, reports: Sequence[Report]
) -> tuple[list[EngineStart], Progress]:
    """Return the engines that have requests waiting and room to wake, and the progress once they have started.

    An engine that wakes is also given the later steps that sample from the same weights, which saves their wakes.
    """
    busy = busy_engines(reports)
    starts = []
    for role in progress.last_started:
        version = version_at(config, role, progress.step)
        due = _due_steps(config, progress, role)
        if due and _can_wake(placement, reports[0], role, version, busy):
            last_with_these_weights = steps_served(config, role, version, due[0])[-1]
            steps = _unstarted_steps(config, progress, role, last_with_these_weights)
            starts.append(EngineStart(role, version, steps, busy))
            progress = progress._replace(last_started={**progress.last_started, role: steps[-1]})
            busy |= {role}
    return starts, progress


def _due_steps(config: Config, progress: Progress, role: Role) -> list[int]:
    """Return the steps that the role's engine must start before this one ends. Async mode includes the next step."""
    last_due = progress.step + 1 if config.schedule.async_staleness else progress.step
    return _unstarted_steps(config, progress, role, last_due)


def _unstarted_steps(config: Config, progress: Progress, role: Role, last: int) -> list[int]:
    """Return the steps up to `last` that need the role's engine, and that it could start now."""
    # The verifier judges the generator's solutions, so it cannot start a step before the generator has.
    last_possible = progress.last_started["generator"] if role == "verifier" else config.run.steps
    steps = range(max(progress.step, progress.last_started[role] + 1), min(last, last_possible) + 1)
    step_plans = (plan_step(config, step, update_offset=progress.update_offset) for step in steps)
    return [step_plan.step for step_plan in step_plans if role == "generator" or step_plan.verifications]


def batches_to_filter(config: Config, reports: Sequence[Report]) -> dict[int, Accuracies]:
    """Return the candidates' accuracies for each step whose candidates every rank has graded.

    In serial mode the steps of one rollout phase ask for more candidates together, whichever was graded first.
    """
    if config.schedule.mode == "serial" and not all(report.is_idle for report in reports):
        return {}
    merged: dict[int, Accuracies] = {}
    for step in reports[0].accuracies:
        by_rank = [report.accuracies[step] for report in reports]
        if None not in by_rank:
            merged[step] = {number: value for of_rank in by_rank if of_rank for number, value in of_rank.items()}
    return merged


def busy_engines(reports: Sequence[Report], steps: range | None = None) -> frozenset[Role]:
    """Return the engines that are busy on any rank with these steps, or by default with any step."""
    by_step = [item for report in reports for item in report.busy.items()]
    return frozenset(role for step, roles in by_step if steps is None or step in steps for role in roles)


def _can_wake(placement: Plan, report: Report, role: Role, version: int, busy: frozenset[Role]) -> bool:
    """Return whether the role's engine can take new requests for this version of its weights now."""
    if placement.split:  # A step then begins with every device idle, and each engine has its devices to itself.
        return True
    if role in busy:  # An engine takes new weights only when it has finished.
        return report.awake.get(role) == version
    return bool(placement.phases_with([role, *busy], report.training))


def _free_ranks(placement: Plan, busy: frozenset[Role]) -> range:
    """Return the ranks whose devices have room for a micro-batch beside the busy engines."""
    if not placement.split:
        return range(placement.ranks if placement.phases_with(busy, training=True) else 0)
    middle = placement.sampling_ranks("verifier").start
    return range(middle if "generator" in busy else 0, middle if "verifier" in busy else placement.ranks)
