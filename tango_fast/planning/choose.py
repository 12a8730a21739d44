"""Chooses the settings that a config leaves open: of all that fit, those with the least predicted time."""

import math
import operator
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from statistics import fmean
from typing import NamedTuple

from tango_fast.algorithm.advantages import needs_whole_batch
from tango_fast.config.schema import Config, MemoryConfig, Offload, Role, Settings, Sharing
from tango_fast.errors import InputError
from tango_fast.model.info import ModelInfo
from tango_fast.plan import PHASES, Component, Plan, RolePlan
from tango_fast.planning import timing
from tango_fast.planning.memory import GIB, MOST_SEQUENCES, Footprint, Hardware
from tango_fast.planning.steps import StepTimer, Workload, workload

USABLE = 0.95  # of the memory; the rest is for fragmentation
_BUDGETS = (32768, 24576, 16384, 12288, 8192, 6144, 5120, 4096, 2048)
_LEAST_GAIN = 1.05  # over taking turns: a smaller one is within the error of the prediction
_SAMPLING_SEQUENCES = 256  # live on an engine of a command that only samples, unless the config says
_SAMPLING_USABLE = 0.88  # of its GPU; the rest is for CUDA contexts and graphs
_CPU_BUDGET = 4096  # more is slower there, since it leaves the caches
# What a process holds besides its tensors: on the device a CUDA context, graphs and NCCL's buffers.
_DEVICE_PROCESS = 1.5 * GIB
_HOST_PROCESS = 4 * GIB
_CPU_PROCESS = 0.3 * GIB
_COMPONENTS: tuple[Component, ...] = ("generator", "verifier", "trainer")


@dataclass(frozen=True)
class PlanEstimate:
    """A plan, with what it is predicted to take."""

    plan: Plan
    hardware: Hardware
    phases: Mapping[str, float]  # bytes on one device
    engines_beside: float  # bytes of the engines that may be awake during an update
    host: float  # bytes on one node
    seconds: Mapping[Role, float]  # of each role's step
    total_seconds: float
    draft_cost: float  # the share of drafted tokens that must be accepted for drafts to pay
    saving_seconds: float = 0.0  # of the total, that wait for checkpoints

    def __str__(self) -> str:
        sizes = f"{self.peak / GIB:.1f} GiB a rank and {self.host / GIB:.1f} on the host"
        return f"planned for {sizes}: {' '.join(as_overrides(self.plan.settings))}"

    @property
    def gpu_hours(self) -> float:
        return round(self.hardware.ranks * self.total_seconds / 3600, 1)

    @property
    def hours(self) -> float:
        return round(self.total_seconds / 3600, 1)

    @property
    def peak(self) -> float:
        return max(self.phases.values())

    @property
    def excess(self) -> float:
        """The shares by which the device's memory and the host's are overdrawn, summed."""
        shares = self.peak / self.hardware.device_bytes, self.host / self.hardware.host_bytes
        return sum(max(0, share - USABLE) for share in shares)

    @property
    def fits(self) -> bool:
        return not self.excess


def as_overrides(settings: Settings) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in settings.items()]


def open_settings(config: Config) -> dict[str, object]:
    """The values that leave every choice to the planner."""
    settings = {f"memory.{key}": getattr(MemoryConfig, key) for key in ("sharing", "offload", "shard_ranks")}
    for role in config.roles:
        settings |= {f"{role}.micro_batch_tokens": 0, f"{role}.recompute_layers": -1, f"{role}.cache_gib": 0.0}
    return settings | {"schedule.split": "auto", "engine.max_sequences": 0}


def make_plan(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware) -> PlanEstimate:
    """Where nothing fits, the plan that comes nearest."""
    return ranked_plans(config, shapes, hardware)[0]


def ranked_plans(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware) -> list[PlanEstimate]:
    """Best first. An optimizer on the host is the last resort."""

    def rank(forecast: PlanEstimate) -> tuple[float, bool, float]:
        plan = forecast.plan
        margin = _LEAST_GAIN if plan.split or (plan.sharing != "none" and not hardware.concurrent) else 1
        return forecast.excess, plan.offload == "optimizer", margin * forecast.total_seconds

    return sorted(_candidates(config, shapes, hardware), key=rank)


def may_split(config: Config, hardware: Hardware) -> bool:
    """Whether "auto" is open to a split: nothing in the config is against it, and the update can start early."""
    algorithm = config.algorithm
    return (
        config.schedule.split == "auto"
        and config.schedule.mode == "overlap"
        and config.schedule.steps_per_wake == 1
        and "verifier" in config.sampled_roles
        and config.memory.sharing in ("auto", "none")
        and hardware.ranks > max(1, config.memory.shard_ranks)
        and algorithm.epochs == algorithm.mini_batches == 1
        and not needs_whole_batch(algorithm.estimator)
        and not algorithm.filters_groups  # nothing is verified until the batch is full
    )


def _candidates(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware) -> Iterator[PlanEstimate]:
    memory = config.memory
    if memory.shard_ranks and hardware.ranks % memory.shard_ranks:
        raise InputError(f"memory.shard_ranks = {memory.shard_ranks} does not divide {hardware.ranks} ranks: change it")
    work = (
        workload(config)
        if hardware.engines
        else Workload({}, {}, dict.fromkeys(shapes, config.run.steps), dict.fromkeys(shapes, 1.0))
    )
    if config.schedule.split is not True or not hardware.engines:
        whole = sorted(n for n in {hardware.node_ranks, hardware.ranks} if hardware.ranks % n == 0)
        for shards in [memory.shard_ranks] if memory.shard_ranks else whole:
            yield from _Search(config, shapes, hardware, work, shards, split=False).plans()
    if hardware.engines and (config.schedule.split is True or (hardware.gpu and may_split(config, hardware))):
        for shards in _halves(config, hardware):
            yield from _Search(config, shapes, hardware, work, shards, split=True).plans()


def _halves(config: Config, hardware: Hardware) -> list[int]:
    """The sizes of shard group that leave each half of a split at least one."""
    chosen = config.memory.shard_ranks
    if hardware.ranks < 2:
        raise InputError("schedule.split = true needs two ranks or more: raise run.processes, or use 'auto'")
    if chosen == hardware.ranks:
        raise InputError(
            f"schedule.split = true needs a whole model on each half, but memory.shard_ranks = {chosen} is every "
            "rank: halve it, or leave it at 0"
        )
    largest = max(n for n in range(1, hardware.ranks) if hardware.ranks % n == 0)
    return [chosen] if chosen else sorted({min(largest, hardware.node_ranks), largest})


class _MicroBatches(NamedTuple):
    budget: int
    recompute: int
    size: float  # bytes, beyond the state and the gradients
    update: timing.Updating


class _Search:
    """The plans with one size of shard group, split or not. It remembers what they have in common."""

    def __init__(
        self,
        config: Config,
        shapes: Mapping[Role, ModelInfo],
        hardware: Hardware,
        work: Workload,
        shards: int,
        split: bool,
    ) -> None:
        self._config = config
        self._hardware = hardware
        self._steps = work.steps
        self._trained = work.trained
        self._layout = Plan(hardware.ranks, shards, split)
        self._engines = config.sampled_roles if hardware.engines else ()
        roles = {role: Footprint(config, role, shape, hardware, shards, split) for role, shape in shapes.items()}
        requests = (
            roles[engine].own_share(wake.requests) for (engine, _), wakes in work.wakes.items() for wake in wakes
        )
        self._fullest = max(requests, default=0)
        self._roles = {
            name: replace(role, most_requests=min(self._fullest, MOST_SEQUENCES)) for name, role in roles.items()
        }
        self._fixed = overhead(self._roles)
        self._draft_cost = fmean([timing.draft_cost(self._roles[role]) for role in self._engines] or [0])
        self._timer = StepTimer(self._roles, work)
        self._size = cache(self._micro_batch_size)
        self._best = cache(self._best_micro_batches)

    def plans(self) -> Iterator[PlanEstimate]:
        fitted = False
        for offload in self._offloads():
            if offload == "optimizer" and fitted:
                return
            for sharing in self._sharings():
                for plan in self._over_caches(offload, sharing):
                    fitted |= plan.fits
                    yield plan

    def _over_caches(self, offload: Offload, sharing: Sharing) -> Iterator[PlanEstimate]:
        """From the largest caches down. Smaller ones gain nothing once a plan fits with the best micro-batches."""
        sizes = [_caches(self._roles[role], self._fullest) for role in self._engines]

        def planned(caches: Iterable[float]) -> PlanEstimate:
            return self._plan(offload, sharing, dict(zip(self._engines, caches, strict=True)))

        def micro_batches(forecast: PlanEstimate) -> list[tuple[int, int]]:
            return [(role.micro_batch_tokens, role.recompute_layers) for role in forecast.plan.roles.values()]

        best = micro_batches(planned(each[-1] for each in sizes))
        enough: list[tuple[float, ...]] = []
        for caches in product(*sizes):
            if any(all(map(operator.le, caches, larger)) for larger in enough):
                continue
            forecast = planned(caches)
            if forecast.fits and micro_batches(forecast) == best:
                enough.append(caches)
            yield forecast

    def _offloads(self) -> Sequence[Offload]:
        if self._config.memory.offload != "auto":
            return [self._config.memory.offload]
        return ["none", "idle_role", "optimizer"] if self._hardware.gpu else ["none"]

    def _sharings(self) -> Sequence[Sharing]:
        schedule = self._config.schedule
        if schedule.mode == "serial" or self._layout.split or not self._engines:
            return ["none"]
        if schedule.async_staleness:
            return ["all"]
        if self._config.memory.sharing != "auto":
            return [self._config.memory.sharing]
        return list(PHASES) if self._config.scorer.generative else ["none", "all"]

    def _plan(self, offload: Offload, sharing: Sharing, caches: Mapping[Role, float]) -> PlanEstimate:
        """Each role's update gets the room that these choices leave."""
        roles = self._roles
        plans = {name: role.engine_plan(caches[name]) if name in caches else RolePlan() for name, role in roles.items()}
        engines: dict[Component, float] = {role: roles[role].engine(size) for role, size in caches.items()}
        together = PHASES[sharing if self._hardware.gpu else "all"]  # on a CPU, a sleeping vLLM frees nothing
        beside = max(sum(engines.get(part, 0) for part in phase) for phase in together if "trainer" in phase)
        phases: dict[str, float] = {}
        updates: dict[Role, timing.Updating] = {}
        working = 0.0  # the largest update's bytes
        for name, role in roles.items():
            if not role.settings.frozen or name not in caches:  # a frozen reward model still computes
                states = {"none": sum(each.state for each in roles.values()), "idle_role": role.state}
                held = self._fixed + states.get(offload, 0)
                gradients = role.gradients * (offload != "optimizer")
                best = self._best(name, USABLE * self._hardware.device_bytes - held - beside - gradients, offload)
                sizes = engines | {"trainer": gradients + best.size}
                for phase in together:
                    present = [part for part in _COMPONENTS if part in phase and part in sizes]
                    if present:
                        label = " + ".join(present)
                        phases[label] = max(phases.get(label, 0), held + sum(sizes[part] for part in present))
                updates[name] = best.update
                working = max(working, sizes["trainer"])
                plans[name] = replace(plans[name], micro_batch_tokens=best.budget, recompute_layers=best.recompute)
        if 0 < len(caches) < len(roles):  # a scorer with no engine learns within the generator's step
            updates = {"generator": timing.Updating(sum(each.seconds for each in updates.values()), early=0)}
        seconds = self._timer.seconds(caches, sharing, updates)
        total = sum(each * self._steps[name] for name, each in seconds.items())
        saving = timing.saving(list(roles.values()), total)
        host = _host(roles.values(), offload, max(phases.values()), working)
        plan = replace(self._layout, sharing=sharing, offload=offload, roles=plans)
        return PlanEstimate(
            plan, self._hardware, phases, beside, host, seconds, total + saving, self._draft_cost, saving
        )

    def _micro_batch_size(self, name: Role, budget: int, recompute: int, offload: Offload) -> float:
        role = self._roles[name]
        if self._hardware.engines and not self._hardware.gpu:  # where a batch is often smaller than the budget
            budget = min(budget, role.batch_tokens)
        return role.micro_batch(budget, recompute, on_host=offload == "optimizer")

    def _best_micro_batches(self, name: Role, room: float, offload: Offload) -> _MicroBatches:
        """The fastest within the room, or else the smallest."""
        role = self._roles[name]
        chosen = role.settings.recompute_layers
        counts = range(role.layers + 1) if chosen < 0 else [min(role.layers, chosen)]
        budgets = [budget for budget in _BUDGETS if self._hardware.gpu or budget <= _CPU_BUDGET]
        budgets = [role.settings.micro_batch_tokens] if role.settings.micro_batch_tokens else budgets
        fitting = []
        for budget in budgets:
            least = bisect_left(counts, True, key=lambda count: self._size(name, budget, count, offload) <= room)
            if least < len(counts):
                fitting.append((budget, counts[least]))
        trained = self._trained[name]
        choices = [
            _MicroBatches(
                budget,
                count,
                self._size(name, budget, count, offload),
                timing.update(role, budget, count, offload, trained),
            )
            for budget, count in fitting or [(budgets[-1], counts[-1])]
        ]
        return min(choices, key=lambda choice: choice.update.seconds)


def _caches(role: Footprint, requests: int) -> list[float]:
    """From room for every live request at its full length, a third less each time, down to room for one."""
    chosen = role.settings.cache_gib
    needed = role.settings.max_length * role.token_cache
    if 0 < chosen * GIB < needed:
        raise InputError(f"{role.role}.cache_gib = {chosen} cannot hold one sequence: it needs {needed / GIB:.3g}")
    counts = [max(1, int(min(role.max_sequences, requests, role.hardware.device_bytes / role.sequence_cache)))]
    while counts[-1] > 1:
        counts.append(counts[-1] * 2 // 3)
    sizes = [math.ceil(100 * count * role.sequence_cache / GIB) / 100 for count in counts]
    return [size * GIB for size in ([chosen] if chosen else sizes)]


def overhead(roles: Mapping[Role, Footprint]) -> float:
    """In every phase: the processes themselves, and the bucket that carries weights between them."""
    role = max(roles.values(), key=lambda role: role.largest)
    return role.largest * role.hardware.value_bytes + _processes(role) * (
        _DEVICE_PROCESS if role.hardware.gpu else _CPU_PROCESS
    )


def _processes(role: Footprint) -> int:
    return 1 + len(role.config.sampled_roles) * role.hardware.engines


def _host(roles: Collection[Footprint], offload: Offload, peak: float, working: float) -> float:
    largest = max(roles, key=lambda role: role.weights)
    hardware = largest.hardware
    config = largest.config
    gradients = [role.gradients for role in roles]
    offloaded = sum(role.state for role in roles)
    if offload == "optimizer":  # torch pins all but Adam's moments, rounding each size up to a power of two
        offloaded = 2 * (offloaded + max(gradients)) - 2 * sum(gradients)
    processes = _processes(largest) * _HOST_PROCESS if hardware.gpu else peak
    checkpoint = hardware.node_ranks * sum(map(timing.own_part_of_a_checkpoint, roles))  # whose buffers are kept
    saving = checkpoint + 4 * largest.weights  # at the end, a whole model in fp32
    if not hardware.gpu and not config.checkpoint.may_save_before(config.run.steps):  # The only save runs alone.
        saving = max(0, saving - hardware.node_ranks * working)
    return hardware.node_ranks * (processes + offloaded * (offload != "none")) + saving


def plan_sampling(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware, rows: int = 0) -> PlanEstimate:
    """For the commands that only sample. On each device, the engines share equally what the weights leave."""
    devices = config.engine.tensor_parallel
    roles = [
        Footprint(config, role, shape, hardware, most_requests=_SAMPLING_SEQUENCES) for role, shape in shapes.items()
    ]
    engines = [role for role in roles if role.role in config.sampled_roles]
    held = sum(role.decoding_buffers(role.max_sequences) for role in engines)
    for role in roles:  # a reward model has no cache, but PRIME has its reference
        held += role.weights * hardware.value_bytes * (1 / devices if role in engines else 1 + role.has_reference)
    share = (
        (_SAMPLING_USABLE * hardware.device_bytes - held) / max(1, len(engines)) / (1 if hardware.paged_cache else 2)
    )
    plans = {
        role.role: RolePlan(role.settings.micro_batch_tokens or _CPU_BUDGET) for role in roles if role not in engines
    }
    seconds = 0.0
    for role in engines:
        if role.shape.config.num_attention_heads % devices:
            raise InputError(f"engine.tensor_parallel = {devices} does not divide the {role.role}'s heads: change it")
        parts = min(devices, role.shape.kv_heads)  # of a sequence's cache
        one = role.sequence_cache / parts
        size = role.settings.cache_gib * GIB or min(share, role.max_sequences * one if hardware.gpu else max(one, GIB))
        if size < one:
            raise InputError(
                f"the {role.role} leaves no room for one sequence in {hardware.device_bytes / GIB:.0f} GiB: raise "
                f"engine.tensor_parallel, or leave {role.role}.cache_gib at 0"
            )
        plans[role.role] = replace(role.engine_plan(size * parts), cache_gib=size / GIB)
        held += size
        seconds += timing.answering(role, size * parts, rows) if rows else 0
    return PlanEstimate(Plan(hardware.ranks, devices, roles=plans), hardware, {"engines": held}, 0, 0, {}, seconds, 0)
