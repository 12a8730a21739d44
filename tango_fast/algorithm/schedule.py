"""Says what each step does, as a pure function of the config, the step's number and where the run resumed.

Steps count from 1. A version of a role's weights is the number of updates that they have had. A rollout phase is the
time from waking an engine to putting it to sleep, in which it may sample for several steps from one version.
"""

import hashlib
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache, partial
from itertools import chain, repeat

import numpy as np

from tango_fast.config.schema import AlphaSchedule, Config, Role
from tango_fast.errors import RunError
from tango_fast.records import START_POSITION, DataPosition, Episode, StepPlan

# Samples wait in host memory until their step, so a rollout phase serves at most this many steps.
_MAX_STEPS_PER_PHASE = 64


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
    """Return how many of the first `steps` steps train the generator."""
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
    """Return how many updates the role has had when the step starts."""
    generator = _generator_updates(config, step - 1)
    return generator if role == "generator" else step - 1 - generator


def plan_step(config: Config, step: int, has_custom_step_rewards: bool = False, update_offset: int = 0) -> StepPlan:
    """Return the role that a step trains, what it samples, and its α.

    `has_custom_step_rewards` can change only α, and never what is sampled, so the rollout code leaves it out.
    `update_offset` is how many more generator updates the run has made than this config would have. It is 0 unless a
    resume has changed the schedule or frozen a role, and keeps α and the learning rates from jumping when it has.
    """
    algorithm = config.algorithm
    warmup = config.schedule.generator_warmup
    earlier = _generator_updates(config, step - 1)
    if _generator_updates(config, step) == earlier:
        return StepPlan(
            step, "verifier", solutions=1, verifications=config.algorithm_of("verifier").group_size, alpha=0.0
        )
    alpha = 0.0
    done = earlier + update_offset - warmup
    if (config.scorer.uses_alpha or has_custom_step_rewards) and done >= 0:
        total = _generator_updates(config, config.run.steps) + update_offset - warmup
        alpha = alpha_at(algorithm.alpha_schedule, algorithm.alpha, algorithm.alpha_min, done, max(1, total))
    share = alpha / algorithm.alpha if alpha and algorithm.verify_by_alpha else 1.0
    verified = bool(alpha) and config.scorer.generative and seeded_chance(share, config.run.seed, "verify", step)
    return StepPlan(step, "generator", algorithm.group_size, algorithm.verifications if verified else 0, alpha, share)


def kl_coef_at(config: Config, role: Role, step: int) -> float:
    """Return a role's KL coefficient: β / share on `algorithm.reference_share` of the steps, and 0 on the others.

    Its mean is β. The steps are drawn at random, since a fixed period would always meet the same place in the cycle of
    generator and verifier steps.
    """
    share = config.algorithm.reference_share
    has_term = seeded_chance(share, config.run.seed, "reference", step)
    return config.algorithm_of(role).kl_coef / share if has_term else 0.0


def lr_at(config: Config, role: Role, step: int, update_offset: int = 0) -> float:
    """Return a role's learning rate in a step. Warm-up and decay count that role's updates, not the run's steps.

    A reward model learns in each of the generator's steps, so it counts those. See `plan_step` for `update_offset`.
    """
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
    """Return the block of `schedule.steps_per_wake` steps that holds this one. All are sampled before any trains."""
    first = step - (step - 1) % config.schedule.steps_per_wake
    return range(first, min(first + config.schedule.steps_per_wake, config.run.steps + 1))


def oldest_version(config: Config, role: Role, step: int) -> int:
    """Return the oldest version of the role's weights that may sample for this step."""
    return max(0, version_at(config, role, block_of(config, step).start) - config.schedule.async_staleness)


def steps_served(config: Config, role: Role, version: int, first: int) -> range:
    """Return the steps, from `first` on, that one rollout phase samples for with this version of the role's weights.

    Outside async mode the last of them does not depend on `first`, so a resumed run groups its steps as an
    uninterrupted run does.
    """
    steps = range(1, config.run.steps + 1)
    block = config.schedule.steps_per_wake
    oldest = partial(oldest_version, config, role)
    too_stale = 1 + bisect_right(steps, version, key=oldest)  # This is the first step that needs newer weights.
    since = 1 + bisect_left(steps, oldest(first), key=oldest)  # An uninterrupted run's phase began at this step.
    limit = _MAX_STEPS_PER_PHASE // block * block
    next_phase = first + limit - (first - since) % limit
    return range(first, min(too_stale, next_phase))


def staleness_of(config: Config, step: int, episodes: Sequence[Episode]) -> dict[Role, int]:
    """Return how many updates old each role's oldest sample is. Raise if that is more than the schedule allows."""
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
    """Return an independent 63-bit seed for each combination of parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seeded_chance(share: float, *parts: int | str) -> bool:
    """Return True with probability `share`, and always the same answer for the same parts."""
    return derive_seed(*parts) < share * 2**63


@lru_cache(maxsize=16)
def _epoch_order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(rows)


def _rows_at(seed: int, positions: range, rows: int, shuffle: bool) -> list[int]:
    """Return the row numbers at these positions of an endless stream of epochs, which are shuffled or in order."""
    if not shuffle:
        return [position % rows for position in positions]
    return [int(_epoch_order(seed, position // rows, rows)[position % rows]) for position in positions]


def _apportion(count: int, weights: Sequence[float]) -> Iterator[int]:
    """Yield an integer share of `count` for each weight. The shares sum to `count`, and none falls as it rises."""
    exact = [Fraction(str(weight)) for weight in weights]
    for index, weight in enumerate(exact):
        share = math.floor(count * weight / sum(exact[index:]) + Fraction(1, 2))
        count -= share
        yield share


def _source_positions(start: DataPosition, problems: int, weights: Sequence[float]) -> list[int]:
    """Return how far each weighted source has been read, once this many problems have been drawn in all."""
    earlier = chain(start.by_source, repeat(0))
    shares = zip(earlier, _apportion(start.problems, weights), _apportion(problems, weights), strict=False)
    return [position + now - before for position, before, now in shares]


def position_after(config: Config, batch: int, step: int, start: DataPosition = START_POSITION) -> DataPosition:
    """Return the position after a step, for a run that has had this config and batch size since `start`."""
    problems = start.problems + (step - start.step) * batch
    by_source = tuple(_source_positions(start, problems, config.data.weights))
    return DataPosition(step, problems, by_source, _generator_updates(config, step) + update_offset_of(config, start))


def update_offset_of(config: Config, start: DataPosition) -> int:
    """Return how many more generator updates the run had made at `start` than this config would have by then."""
    return start.generator_updates - _generator_updates(config, start.step)


def batch_rows(
    seed: int,
    step: int,
    batch: int,
    rows: int,
    mixture: Sequence[tuple[int, float]] = (),
    start: DataPosition = START_POSITION,
    shuffle: bool = True,
) -> list[int]:
    """Return the rows of a step's batch, which go on from `start` whatever the batch size was before it.

    `mixture` has each source's rows and weight. Each source then goes through its own epochs.
    """
    drawn = start.problems + (step - 1 - start.step) * batch
    if not mixture:
        return _rows_at(seed, range(drawn, drawn + batch), rows, shuffle)
    sizes, weights = zip(*mixture, strict=True)
    spans = map(range, _source_positions(start, drawn, weights), _source_positions(start, drawn + batch, weights))
    chosen = []
    for source, positions in enumerate(spans):
        first = sum(sizes[:source])
        in_source = _rows_at(derive_seed(seed, "source", source), positions, sizes[source], shuffle)
        chosen += [first + row for row in in_source]
    return np.random.default_rng(derive_seed(seed, "mixture", step)).permutation(chosen).tolist()
