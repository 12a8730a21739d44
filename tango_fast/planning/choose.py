"""The search for the settings that a config leaves open. Of the plans that fit in memory, it takes the fastest."""

import math
import operator
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.memory import MemoryEstimate, max_live_requests
from tango_fast.planning.role import VLLM_MAX_SEQUENCES, PlacedRole
from tango_fast.planning.steps import StepTimer, Workload, count_workload
from tango_fast.planning.tensor_parallel import candidate_sizes, suits_layout

USABLE_SHARE = 0.95  # The rest of the memory is left for fragmentation.
_TOKEN_BUDGETS = (32768, 24576, 16384, 12288, 8192, 6144, 5120, 4096, 2048)  # A micro-batch gets one of these.
CPU_TOKEN_BUDGET = 4096  # A larger micro-batch is slower on a CPU, since it outgrows the caches.
# A split, or sharing a GPU without MPS, must be this much faster than taking turns. A smaller gain is within the error
# of the prediction.
_MIN_SPEEDUP = 1.05
# Engines on several GPUs must be this much faster than engines on one, since they have not run on real GPUs yet.
MIN_TENSOR_PARALLEL_SPEEDUP = 1.25
# A process holds this much besides its tensors. On a GPU that is a CUDA context, graphs and NCCL's buffers.
_PROCESS_GPU_BYTES = 2 * GIB  # A rank and its two sleeping vLLM engines were measured at 6.0 GiB together.
_ALL_REDUCE_GPU_BYTES = GIB  # A tensor-parallel worker is assumed to hold this much more, asleep too.
_PROCESS_HOST_BYTES = 4 * GIB
_CPU_PROCESS_BYTES = 0.3 * GIB
_COMPONENTS: tuple[Component, ...] = ("generator", "verifier", "trainer")


@dataclass(frozen=True)
class PlanEstimate:
    """A plan, with the memory and the time that it is predicted to take.

    Attributes:
        phases: The bytes on one device, for each set of components that hold it together.
        colocated_engine_bytes: The bytes of the engines that may be awake during an update.
        host: The bytes of host memory on one node.
        seconds: The mean duration of each role's steps.
        total_seconds: The duration of the entire run.
        break_even_acceptance: The share of draft tokens that must be accepted for speculative decoding to pay.
        checkpoint_seconds: The part of `total_seconds` that is spent waiting for checkpoints.
    """

    plan: Plan
    hardware: Hardware
    phases: Mapping[str, float]
    colocated_engine_bytes: float
    host: float
    seconds: Mapping[Role, float]
    total_seconds: float
    break_even_acceptance: float
    checkpoint_seconds: float = 0.0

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
        """Return the most bytes that one device holds at any time."""
        return max(self.phases.values())

    @property
    def excess(self) -> float:
        """Return how far the plan exceeds the usable memory, or 0 if it fits."""
        return _excess(self.peak, self.host, self.hardware)

    @property
    def fits(self) -> bool:
        return not self.excess


def _excess(device_peak: float, host: float, hardware: Hardware) -> float:
    """Return how far these bytes exceed the usable memory: the device's share and the host's share, summed."""
    on_device = max(0, device_peak / hardware.device_bytes - USABLE_SHARE)
    return on_device + max(0, host / hardware.host_bytes - USABLE_SHARE)


def as_overrides(settings: Settings) -> list[str]:
    """Format settings as the `key=value` words of a command line."""
    return [f"{key}={str(value).lower()}" for key, value in settings.items()]


def auto_settings(config: Config) -> dict[str, object]:
    """Return the overrides that leave every choice to the planner."""
    settings = {f"memory.{key}": getattr(MemoryConfig, key) for key in ("sharing", "offload", "shard_ranks")}
    for role in config.roles:
        settings |= {f"{role}.micro_batch_tokens": 0, f"{role}.recompute_layers": -1, f"{role}.cache_gib": 0.0}
    return settings | {"schedule.split": "auto", "engine.max_sequences": 0, "engine.tensor_parallel": 0}


def make_plan(config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware) -> PlanEstimate:
    """Return the fastest plan for training that fits in memory, or the one that comes nearest if none fits."""
    return rank_plans(config, model_infos, hardware)[0]


def rank_plans(config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware) -> list[PlanEstimate]:
    """Return the plans that fit, best first, and then the nearest plans of the layouts in which none fits.

    An optimizer on the host is the last resort.
    """
    if hardware.engines:
        workload = count_workload(config)
    else:
        workload = Workload({}, {}, dict.fromkeys(model_infos, config.run.steps), dict.fromkeys(model_infos, 1.0))
    layouts = list(_layouts(config, hardware))
    estimates: list[PlanEstimate] = []
    for size, layout in product(candidate_sizes(config, model_infos, hardware, layouts), layouts):
        if suits_layout(size, layout):
            estimates += _Search(config, model_infos, hardware, workload, replace(layout, tensor_parallel=size)).plans()

    def sort_key(estimate: PlanEstimate) -> tuple[float, bool, float]:
        plan = estimate.plan
        margin = _MIN_SPEEDUP if plan.split or (plan.sharing != "none" and not hardware.concurrent) else 1
        return estimate.excess, plan.offload == "optimizer", margin * estimate.total_seconds

    estimates.sort(key=sort_key)
    on_one_gpu = next((estimate for estimate in estimates if estimate.plan.tensor_parallel == 1), None)
    if on_one_gpu and on_one_gpu.fits:
        limit = on_one_gpu.total_seconds / MIN_TENSOR_PARALLEL_SPEEDUP
        estimates.sort(key=lambda e: (e.excess, e.plan.tensor_parallel > 1 and e.total_seconds >= limit))
    return estimates


def may_split(config: Config, hardware: Hardware, tensor_parallel: int = 1) -> bool:
    """Return whether `schedule.split="auto"` may choose a split.

    It may if nothing in the config rules one out, the update can start before the batch is complete, and engines of
    this size fit in the halves.
    """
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
        and not algorithm.filters_groups  # With this filter, nothing is verified until the batch is full.
        and any(suits_layout(tensor_parallel, layout) for layout in _split_layouts(config, hardware))
    )


def _layouts(config: Config, hardware: Hardware) -> Iterator[Plan]:
    """Yield the layouts of the ranks to consider, as plans that have only a shard group size and a split."""
    ranks = hardware.ranks
    configured = config.memory.shard_ranks
    if configured and ranks % configured:
        raise InputError(f"memory.shard_ranks = {configured} does not divide {ranks} ranks: change it")
    if config.schedule.split is not True or not hardware.engines:
        sizes = [configured] if configured else sorted({hardware.node_ranks, ranks})
        yield from (Plan(ranks, size) for size in sizes if ranks % size == 0)
    if hardware.engines and (config.schedule.split is True or (hardware.gpu and may_split(config, hardware))):
        yield from _split_layouts(config, hardware)


def _split_layouts(config: Config, hardware: Hardware) -> list[Plan]:
    """Return the layouts of a split, whose shard group sizes give each half at least one group."""
    configured = config.memory.shard_ranks
    if hardware.ranks < 2:
        raise InputError("schedule.split = true needs two ranks or more: raise run.processes, or use 'auto'")
    if configured == hardware.ranks:
        raise InputError(
            f"schedule.split = true needs a whole model on each half, but memory.shard_ranks = {configured} is every "
            "rank: halve it, or leave it at 0"
        )
    largest = max(size for size in range(1, hardware.ranks) if hardware.ranks % size == 0)
    sizes = [configured] if configured else sorted({min(largest, hardware.node_ranks), largest})
    return [Plan(hardware.ranks, size, split=True) for size in sizes]


class _MicroBatching(NamedTuple):
    """A choice of micro-batch size and recomputation, with what it costs."""

    budget: int
    recompute: int
    peak: float  # These bytes come on top of the state and the gradients.
    time: timing.UpdateTime


class _Allocation(NamedTuple):
    """A plan's choices and the memory that they need, before its time is predicted."""

    offload: Offload
    sharing: Sharing
    caches: Mapping[Role, float]
    micro_batching: Mapping[Role, _MicroBatching]
    phases: Mapping[str, float]
    colocated_engine_bytes: float
    host: float
    excess: float


class _Search:
    """The search among the plans that have one layout of the ranks. It caches what those plans have in common.

    Most plans do not fit, and predicting time is the costly part, so memory is predicted first.
    """

    def __init__(
        self, config: Config, infos: Mapping[Role, ModelInfo], hardware: Hardware, workload: Workload, layout: Plan
    ) -> None:
        self._config = config
        self._hardware = hardware
        self._workload = workload
        self._layout = layout
        self._engines = config.sampled_roles if hardware.engines else ()
        roles = {name: PlacedRole.in_plan(config, name, infos[name], hardware, layout) for name in infos}
        rollouts = [(roles[engine], phase) for (engine, _), phases in workload.rollouts.items() for phase in phases]
        self._max_requests = max((role.busiest_engine_share(phase.requests) for role, phase in rollouts), default=0)
        max_sequences = min(self._max_requests, VLLM_MAX_SEQUENCES)
        self._roles = {name: replace(role, default_max_sequences=max_sequences) for name, role in roles.items()}
        self._memory = {name: MemoryEstimate(role) for name, role in self._roles.items()}
        self._overhead = overhead_bytes(self._roles)
        self._break_even = fmean([timing.break_even_acceptance(self._roles[name]) for name in self._engines] or [0])
        self._timer = StepTimer(self._roles, workload)
        self._cached_peak = cache(self._micro_batch_peak)
        self._cached_micro_batching = cache(self._choose_micro_batching)
        self._cached_update_time = cache(self._update_time)
        self._cached_engine_bytes = cache(lambda name, size: self._memory[name].engine(size))

    def plans(self) -> list[PlanEstimate]:
        """Return the plans for this layout that fit, or else those that come nearest.

        The optimizer goes to the host only if no other plan has fitted.
        """
        allocations: list[_Allocation] = []
        for offload in self._offloads():
            if offload == "optimizer" and any(not allocation.excess for allocation in allocations):
                break
            for sharing in self._sharings():
                allocations += self._search_cache_sizes(offload, sharing)
        least = min(allocation.excess for allocation in allocations)
        return [self._estimate(allocation) for allocation in allocations if allocation.excess == least]

    def _offloads(self) -> Sequence[Offload]:
        if self._config.memory.offload != "auto":
            return [self._config.memory.offload]
        return ["none", "idle_role", "optimizer"] if self._hardware.gpu else ["none"]

    def _sharings(self) -> Sequence[Sharing]:
        """Return the values of `memory.sharing` that this schedule and layout leave to choose from."""
        schedule = self._config.schedule
        if schedule.mode == "serial" or self._layout.split or not self._engines:
            return ["none"]
        if schedule.async_staleness:
            return ["all"]
        if self._config.memory.sharing != "auto":
            return [self._config.memory.sharing]
        # Each all-reduce needs all of an engine's GPUs at once, and would spin while another process holds one of them.
        if self._layout.tensor_parallel > 1 and self._hardware.gpu:
            return ["none"]
        return list(PHASES) if "verifier" in self._engines else ["none", "all"]

    def _search_cache_sizes(self, offload: Offload, sharing: Sharing) -> Iterator[_Allocation]:
        """Yield an allocation for each combination of the engines' KV cache sizes, from the largest down.

        The smallest caches allow the best micro-batches. Once a plan fits with those micro-batches, smaller caches
        gain nothing, so they are skipped. On a GPU, a cache that exceeds the memory by more than the smallest does,
        even beside the other engine's smallest, can never be chosen, so it is skipped too.
        """
        sizes = [_cache_sizes(self._roles[name], self._max_requests) for name in self._engines]

        def allocate(caches: Iterable[float]) -> _Allocation:
            return self._allocate(offload, sharing, dict(zip(self._engines, caches, strict=True)))

        smallest = dict(zip(self._engines, map(min, sizes), strict=True))
        best = allocate(smallest.values())

        def without_oversized(name: Role, options: list[float]) -> list[float]:
            def may_be_chosen(size: float) -> bool:
                return self._allocate(offload, sharing, smallest | {name: size}).excess <= best.excess

            return options[bisect_left(options, True, key=may_be_chosen) :]

        if self._hardware.gpu:
            sizes = list(map(without_oversized, self._engines, sizes))
        small_enough: list[tuple[float, ...]] = []
        for caches in product(*sizes):
            if any(all(map(operator.le, caches, larger)) for larger in small_enough):
                continue
            allocation = allocate(caches)
            if not allocation.excess and allocation.micro_batching == best.micro_batching:
                small_enough.append(caches)
            yield allocation

    def _allocate(self, offload: Offload, sharing: Sharing, caches: Mapping[Role, float]) -> _Allocation:
        """Complete these choices with the micro-batches that they leave room for, and predict their memory."""
        engines: dict[Component, float] = {name: self._cached_engine_bytes(name, size) for name, size in caches.items()}
        together = PHASES[sharing if self._hardware.gpu else "all"]  # On a CPU, a sleeping vLLM frees nothing.
        colocated = max(sum(engines.get(part, 0) for part in phase) for phase in together if "trainer" in phase)
        phases: dict[str, float] = {}
        choices: dict[Role, _MicroBatching] = {}
        largest_update = 0.0
        for name, memory in self._memory.items():
            # A frozen role with an engine only samples. A frozen reward model has no engine, and computes.
            if self._roles[name].settings.frozen and name in caches:
                continue
            states = {"none": sum(other.state for other in self._memory.values()), "idle_role": memory.state}
            resident = self._overhead + states.get(offload, 0)
            gradients = 0 if offload == "optimizer" else memory.gradients
            room = USABLE_SHARE * self._hardware.device_bytes - resident - colocated - gradients
            choices[name] = self._cached_micro_batching(name, room, offload)
            sizes = engines | {"trainer": gradients + choices[name].peak}
            for phase in together:
                present = [part for part in _COMPONENTS if part in phase and part in sizes]
                if present:
                    label = " + ".join(present)
                    phases[label] = max(phases.get(label, 0), resident + sum(sizes[part] for part in present))
            largest_update = max(largest_update, sizes["trainer"])
        peak = max(phases.values())
        host = self._host_bytes(offload, peak, largest_update)
        excess = _excess(peak, host, self._hardware)
        return _Allocation(offload, sharing, caches, choices, phases, colocated, host, excess)

    def _estimate(self, allocation: _Allocation) -> PlanEstimate:
        """Turn an allocation into a plan, and predict its time."""
        offload, sharing, caches, choices, phases, colocated, host, _ = allocation
        roles = self._roles
        plans = {name: plan_engine(roles[name], caches[name]) if name in caches else RolePlan() for name in roles}
        for name, choice in choices.items():
            plans[name] = replace(plans[name], micro_batch_tokens=choice.budget, recompute_layers=choice.recompute)
        updates = {name: choice.time for name, choice in choices.items()}
        if 0 < len(caches) < len(roles):  # A reward model learns within the generator's step.
            updates = {"generator": timing.UpdateTime(sum(time.total for time in updates.values()), overlappable=0)}
        seconds = self._timer.mean_seconds(caches, sharing, updates)
        training = sum(mean * self._workload.steps[name] for name, mean in seconds.items())
        saving = timing.checkpoint_seconds(list(roles.values()), training)
        plan = replace(self._layout, sharing=sharing, offload=offload, roles=plans)
        total = training + saving
        return PlanEstimate(plan, self._hardware, phases, colocated, host, seconds, total, self._break_even, saving)

    def _update_time(self, name: Role, budget: int, recompute: int, offload: Offload) -> timing.UpdateTime:
        return timing.update_time(self._roles[name], budget, recompute, offload, self._workload.trained_share[name])

    def _micro_batch_peak(self, name: Role, budget: int, recompute: int, offload: Offload) -> float:
        if self._hardware.engines and not self._hardware.gpu:  # On a CPU, a batch is often smaller than the budget.
            budget = min(budget, self._roles[name].max_batch_tokens)
        return self._memory[name].micro_batch(budget, recompute, on_host=offload == "optimizer")

    def _choose_micro_batching(self, name: Role, room: float, offload: Offload) -> _MicroBatching:
        """Return the fastest micro-batch size and recomputation that fit in `room` bytes, or else the smallest."""
        role = self._roles[name]
        configured = role.settings.recompute_layers
        counts = range(role.layers + 1) if configured < 0 else [min(role.layers, configured)]
        budgets = [budget for budget in _TOKEN_BUDGETS if self._hardware.gpu or budget <= CPU_TOKEN_BUDGET]
        budgets = [role.settings.micro_batch_tokens] if role.settings.micro_batch_tokens else budgets
        fitting = []
        for budget in budgets:
            first = bisect_left(counts, True, key=lambda count: self._cached_peak(name, budget, count, offload) <= room)
            if first < len(counts):
                fitting.append((budget, counts[first]))
        choices = []
        for budget, count in fitting or [(budgets[-1], counts[-1])]:
            time = self._cached_update_time(name, budget, count, offload)
            choices.append(_MicroBatching(budget, count, self._cached_peak(name, budget, count, offload), time))
        return min(choices, key=lambda choice: choice.time.total)

    def _host_bytes(self, offload: Offload, device_peak: float, largest_update: float) -> float:
        """Return the peak of one node's host memory, given a device's peak and the largest update's working memory."""
        hardware = self._hardware
        memories = self._memory.values()
        offloaded = 0 if offload == "none" else sum(memory.state for memory in memories)
        if offload == "optimizer":  # torch pins all but Adam's moments, and rounds each size up to a power of two.
            gradients = [memory.gradients for memory in memories]
            offloaded = 2 * (offloaded + max(gradients)) - 2 * sum(gradients)
        size = self._layout.tensor_parallel
        per_engine = 1 + 1 / size if size > 1 else 1  # With several workers, vLLM's scheduler has a process of its own.
        count = 1 + per_engine * _engines_per_rank(self._config, hardware)
        processes = count * _PROCESS_HOST_BYTES if hardware.gpu else device_peak
        # A checkpoint's buffers are kept after it is written. At the end of the run, each model is exported.
        saving = hardware.node_ranks * sum(memory.checkpoint for memory in memories)
        saving += max(memory.export for memory in memories)
        if not hardware.gpu and not self._config.checkpoint.may_save_before(self._config.run.steps):
            saving = max(0, saving - hardware.node_ranks * largest_update)  # The only save comes after the last update.
        return hardware.node_ranks * (processes + offloaded) + saving


def _cache_sizes(role: PlacedRole, requests: int) -> list[float]:
    """Return the KV cache sizes to try for an engine that gets up to `requests` at once, in bytes.

    The first holds every live request at its full length. Each next one is a third smaller, down to one sequence.
    """
    configured = role.settings.cache_gib
    needed = role.settings.max_length * role.cache_bytes_per_token
    if 0 < configured * GIB < needed:
        raise InputError(f"{role.name}.cache_gib = {configured} cannot hold one sequence: it needs {needed / GIB:.3g}")
    if configured:
        return [configured * GIB]
    sequence = MemoryEstimate(role).sequence_cache
    counts = [max(1, int(min(role.max_sequences, requests, role.hardware.device_bytes / sequence)))]
    while counts[-1] > 1:
        counts.append(counts[-1] * 2 // 3)
    return [math.ceil(100 * count * sequence / GIB) / 100 * GIB for count in counts]


def plan_engine(role: PlacedRole, cache_bytes: float) -> RolePlan:
    """Return the plan of an engine with this KV cache. The torch engine admits only what fits, so it needs no cap."""
    live = max_live_requests(role, cache_bytes) if role.hardware.paged_cache else role.max_sequences
    return RolePlan(cache_gib=cache_bytes / GIB, live_requests=live)


def overhead_bytes(roles: Mapping[Role, PlacedRole]) -> float:
    """Return what a device holds at all times: the processes, and the buffer that carries weights between them."""
    any_role = next(iter(roles.values()))
    per_process = _PROCESS_GPU_BYTES if any_role.hardware.gpu else _CPU_PROCESS_BYTES
    buffer = max(MemoryEstimate(role).largest_tensor for role in roles.values())
    engines = _engines_per_rank(any_role.config, any_role.hardware)
    all_reduce = _ALL_REDUCE_GPU_BYTES if any_role.tensor_parallel > 1 and any_role.hardware.gpu else 0
    return buffer + per_process + engines * (per_process + all_reduce)


def _engines_per_rank(config: Config, hardware: Hardware) -> int:
    return len(config.sampled_roles) if hardware.engines else 0
