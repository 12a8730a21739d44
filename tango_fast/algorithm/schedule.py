"""What each step does, as a pure function of the config, the step's number and where the run resumed."""

import hashlib
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import chain, repeat

import numpy as np

from tango_fast.config.schema import AlphaSchedule, Config, Role
from tango_fast.errors import RunError
from tango_fast.records import START_POSITION, DataPosition, Episode, StepPlan

# Samples wait in host memory until their step, so a wake that could serve the whole run serves this many.
_MOST_STEPS_A_WAKE = 64


def _decay(schedule: str, progress: float) -> float:
    """Return a factor that stays at 1, or falls from 1 to 0 as `progress` goes from 0 to 1."""
    return {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]


def alpha_at(schedule: AlphaSchedule, start: float, floor: float, update: int, total: int) -> float:
    """Return α, the weight of the step advantages, which decays from `start` to `floor` over `total` updates."""
    if schedule == "constant" or start == 0:
        return start
    progress = min(update / total, 1.0)
    if schedule == "exp":
        return max(floor, start * (floor / start) ** progress)
    return floor + (start - floor) * _decay(schedule, progress)


def lr_factor(schedule: str, warmup: int, done: int, total: int) -> float:
    """Return the share of the peak learning rate after `done` of `total` updates: a linear warm-up, and then decay."""
    if done < warmup:
        return (done + 1) / warmup
    return _decay(schedule, (done - warmup) / max(1, total - warmup))


def _generator_updates(config: Config, steps: int) -> int:
    """How many of the first `steps` steps train the generator."""
    schedule = config.schedule
    if config.generator.frozen:
        return 0
    if config.verifier.frozen or not config.scorer.generative:
        return steps
    cycling = max(0, steps - schedule.generator_warmup - schedule.verifier_warmup)
    cycles, rest = divmod(cycling, schedule.generator_steps + schedule.verifier_steps)
    in_cycles = cycles * schedule.generator_steps + min(rest, schedule.generator_steps)
    return min(steps, schedule.generator_warmup) + in_cycles


def version_at(config: Config, role: Role, step: int) -> int:
    """How many updates the role has had when the step starts."""
    generator = _generator_updates(config, step - 1)
    return generator if role == "generator" else step - 1 - generator


def plan_step(config: Config, step: int, has_custom_step_rewards: bool = False, update_offset: int = 0) -> StepPlan:
    """Return the role that a step trains, what it samples, and its α.

    `update_offset` is how many more generator updates the run has made than this config would have. It is 0 unless a
    resume has changed the schedule or frozen a role, and keeps α and the learning rates from jumping when it has.
    """
    algorithm = config.algorithm
    warmup = config.schedule.generator_warmup
    earlier = _generator_updates(config, step - 1)
    if _generator_updates(config, step) == earlier:
        return StepPlan(step, "verifier", solutions=1, verifications=algorithm.group_size, alpha=0.0)
    alpha = 0.0
    done = earlier + update_offset - warmup
    if (config.scorer.uses_alpha or has_custom_step_rewards) and done >= 0:
        total = _generator_updates(config, config.run.steps) + update_offset - warmup
        alpha = alpha_at(algorithm.alpha_schedule, algorithm.alpha, algorithm.alpha_min, done, max(1, total))
    share = alpha / algorithm.alpha if alpha and algorithm.verify_by_alpha else 1.0
    verified = bool(alpha) and config.scorer.generative and seeded_chance(share, config.run.seed, "verify", step)
    return StepPlan(step, "generator", algorithm.group_size, algorithm.verifications if verified else 0, alpha, share)


def kl_coef_at(config: Config, step: int) -> float:
    """At random, since a fixed period would meet the same place of the cycle each time. Its mean is β."""
    share = config.algorithm.reference_share
    return config.algorithm.kl_coef / share if seeded_chance(share, config.run.seed, "reference", step) else 0.0


def lr_at(config: Config, role: Role, step: int, update_offset: int = 0) -> float:
    """Over the role's own steps: a linear warm-up, and then the rate stays, or falls towards 0."""
    settings = config.roles[role]
    counted: Role = "generator" if config.scorer.is_reward_model else role
    offset = update_offset if counted == "generator" else -update_offset
    done = version_at(config, counted, step) + offset
    total = version_at(config, counted, config.run.steps + 1) + offset
    return settings.lr * lr_factor(settings.lr_schedule, settings.lr_warmup, done, total)


def is_verified(config: Config, plan: StepPlan, index: int) -> bool:
    """Return whether a step verifies the solutions of the problem at this index of its batch."""
    share = config.algorithm.verify_share if plan.role == "generator" else 1
    return bool(plan.verifications) and seeded_chance(share, config.run.seed, "verify", plan.step, index)


def request_seed(config: Config, step: int, *position: int) -> int:
    """Return the sampling seed of a solution, at (problem, member), or of a verification, at (problem, member, n)."""
    return derive_seed(config.run.seed, step, *position)


def block_of(config: Config, step: int) -> range:
    """The `schedule.steps_per_wake` steps that are all sampled before the first of them changes a weight."""
    first = step - (step - 1) % config.schedule.steps_per_wake
    return range(first, min(first + config.schedule.steps_per_wake, config.run.steps + 1))


def oldest_version(config: Config, role: Role, step: int) -> int:
    """Of the role's weights that may sample for this step."""
    return max(0, version_at(config, role, block_of(config, step).start) - config.schedule.async_staleness)


def steps_served(config: Config, role: Role, version: int, first: int) -> range:
    """The steps from `first` on that one wake with this version of the role's weights samples for.

    Outside async mode its end does not depend on `first`, so a resumed run groups its steps as the unbroken one.
    """
    steps = range(1, config.run.steps + 1)
    block = config.schedule.steps_per_wake

    def oldest(step: int) -> int:
        return oldest_version(config, role, step)

    too_stale = 1 + bisect_right(steps, version, key=oldest)  # the first step that this version may not serve
    since = 1 + bisect_left(steps, oldest(first), key=oldest)  # where the unbroken run's wake began
    most = _MOST_STEPS_A_WAKE // block * block
    next_wake = first + most - (first - since) % most
    return range(first, min(too_stale, next_wake))


def staleness_of(config: Config, step: int, episodes: Sequence[Episode]) -> dict[Role, int]:
    """How many updates old each role's oldest sample is."""
    attempts = [attempt for episode in episodes for attempt in episode.attempts]
    versions: dict[Role, list[int]] = {
        "generator": [attempt.solution.completion.version for attempt in attempts],
        "verifier": [sample.completion.version for attempt in attempts for sample in attempt.verifications],
    }
    ages = {role: max((version_at(config, role, step) - v for v in versions[role]), default=0) for role in config.roles}
    if max(ages.values()) > config.schedule.staleness:
        raise RunError(f"samples of step {step} are {ages} updates old, which is a scheduler bug")
    return ages


def derive_seed(*parts: int | str) -> int:
    """An independent 63-bit seed for each combination of parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seeded_chance(share: float, *parts: int | str) -> bool:
    """True for this share of all the combinations of parts."""
    return derive_seed(*parts) < share * 2**63


@lru_cache(maxsize=16)
def _epoch_order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(rows)


def _rows(seed: int, places: range, rows: int) -> list[int]:
    """Of an endless stream of shuffled epochs."""
    return [int(_epoch_order(seed, place // rows, rows)[place % rows]) for place in places]


def _shares(count: int, weights: Sequence[float]) -> Iterator[int]:
    """They sum to `count`, and none falls as it rises."""
    exact = [Fraction(str(weight)) for weight in weights]
    for place, weight in enumerate(exact):
        own = math.floor(count * weight / sum(exact[place:]) + Fraction(1, 2))
        count -= own
        yield own


def _source_places(start: DataPosition, problems: int, weights: Sequence[float]) -> list[int]:
    """Return how far each weighted source has been read, once this many problems have been drawn in all."""
    earlier = chain(start.by_source, repeat(0))
    shares = zip(earlier, _shares(start.problems, weights), _shares(problems, weights), strict=False)
    return [place + now - before for place, before, now in shares]


def position_after(config: Config, batch: int, step: int, start: DataPosition = START_POSITION) -> DataPosition:
    """Return the position after a step, for a run that has had this config and batch size since `start`."""
    problems = start.problems + (step - start.step) * batch
    by_source = tuple(_source_places(start, problems, config.data.weights))
    return DataPosition(step, problems, by_source, _generator_updates(config, step) + update_offset_of(config, start))


def update_offset_of(config: Config, start: DataPosition) -> int:
    return start.generator_updates - _generator_updates(config, start.step)


def batch_rows(
    seed: int,
    step: int,
    batch: int,
    rows: int,
    mixture: Sequence[tuple[int, float]] = (),
    start: DataPosition = START_POSITION,
) -> list[int]:
    """Return the rows of a step's batch, which go on from `start` whatever the batch size was before it.

    `mixture` has each source's rows and weight. Each source then goes through its own epochs.
    """
    drawn = start.problems + (step - 1 - start.step) * batch
    if not mixture:
        return _rows(seed, range(drawn, drawn + batch), rows)
    sizes, weights = zip(*mixture, strict=True)
    spans = map(range, _source_places(start, drawn, weights), _source_places(start, drawn + batch, weights))
    chosen = []
    for source, places in enumerate(spans):
        first = sum(sizes[:source])
        chosen += [first + row for row in _rows(derive_seed(seed, "source", source), places, sizes[source])]
    return np.random.default_rng(derive_seed(seed, "mixture", step)).permutation(chosen).tolist()
