"""Engines that read their weights from files, for the commands that only sample."""

import logging
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.config import Config, Role
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineSpec
from tango_fast.errors import InputError
from tango_fast.evaluation.best_of_n import BestOfN, Rate
from tango_fast.grading.pool import Graders, check_reward
from tango_fast.launch.builtin import resolved
from tango_fast.launch.preflight import check_roles, choose_engine, find_roles, this_hardware
from tango_fast.model.shape import Shape
from tango_fast.model.source import ModelSource, find_model
from tango_fast.planning.footprint import GIB, Footprint, Hardware
from tango_fast.records import Completion, Request
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import alone, process_count, threads_each, under_torchrun
from tango_fast.runtime.trace import Trace
from tango_fast.scorers.factory import make_scorer
from tango_fast.trainer.policy import Policy

log = logging.getLogger(__name__)

_USABLE = 0.88  # the rest of a GPU is for CUDA contexts and graphs
_CPU_CACHE = GIB
_SEQUENCES = 256  # live on one engine, unless the config says


@dataclass(frozen=True)
class EnginePool:
    """A copy of each role's engine on every `engine.tensor_parallel` devices of this machine."""

    engines: Mapping[Role, list[Engine]]

    def submit(self, role: Role, request: Request) -> Future[Completion]:
        engines = self.engines[role]  # equal prompts go to one engine, whose prefix cache then hits
        return engines[zlib.crc32(request.prompt.tobytes()) % len(engines)].submit(request)

    def ask(self, role: Role, requests: Sequence[Request]) -> list[Completion]:
        futures = [self.submit(role, request) for request in requests]
        return [future.result() for future in tqdm(futures, role, unit="sample", disable=None, leave=False)]


class InferenceService:
    """Checks all that it can when it is made. No model loads until `started`."""

    def __init__(self, config: Config, roles: Sequence[Role], record: dict[str, Any] | None = None) -> None:
        config = _with_sequences(config)
        self._config = config
        self._compute = choose_compute(config.run)
        split = config.engine.tensor_parallel
        self._kind = choose_engine(config.engine, self._compute)
        gpu = self._compute.device.type == "cuda"
        if under_torchrun():
            raise InputError("this command uses one machine's devices by itself: run it without torchrun")
        if split > 1 and self._kind != "vllm":
            raise InputError(f"engine.tensor_parallel = {split} needs vLLM: install the vllm extra, or set it to 1")
        self._devices = process_count(config.run) if gpu else config.run.processes or split
        if self._devices % split:
            raise InputError(f"engine.tensor_parallel = {split} does not divide {self._devices} devices: change it")
        check_roles(config, roles)
        self.reward = check_reward(config.grading)
        self._reference = None
        if config.scorer.mirrors_generator and "verifier" in roles:
            if not config.verifier.reference:
                raise InputError(
                    "an untrained PRIME model scores nothing: give its run's folder, or verifier.reference"
                )
            self._reference = find_model(resolved(config.verifier.reference, "generator"), "verifier.reference")
        self.sources, self.prompters = find_roles(config, roles, record)
        self._caches = cache_sizes(config, self.sources, this_hardware(config, self._compute, self._kind))
        self.paths = f"{self._kind} engine, device {self._compute.device.type}, {self._devices // split} of each"

    @contextmanager
    def started(self) -> Iterator[tuple[BestOfN, EnginePool]]:
        config = self._config
        split = self._config.engine.tensor_parallel
        threads = threads_each(config.run, self._devices)
        logs = Path(tempfile.mkdtemp(prefix="tango-logs-"))  # kept if an engine fails
        log.info("%s: %s", self.paths, ", ".join(f"{role} {config.roles[role].model}" for role in self.sources))
        with ExitStack() as stack:
            pool = EnginePool({role: [] for role in self.sources if role in config.sampled_roles})
            for role, engines in pool.engines.items():
                source = self.sources[role]
                for first in range(0, self._devices, split):
                    own = {"cache_bytes": self._caches[role], "threads": threads, "from_files": True, "devices": split}
                    spec = EngineSpec.of(config, role, self._kind, source, choose_compute(config.run, first), **own)
                    engine = Engine(f"{role} engine", spec, None, logs / f"{role}-{first}.log", Trace())
                    engines.append(stack.enter_context(closing(engine)))
                    engine.resume(threads)
                if self._compute.device.type == "cuda":
                    for engine in engines:
                        engine.wait_until_started()  # vLLM measures free memory as it starts
            graders = stack.enter_context(closing(Graders(config.grading, Trace(), self.reward)))
            rate = self._reward_model(stack) if config.scorer.rates and "verifier" in self.sources else None
            yield BestOfN(config, self.prompters, graders, pool.ask, rate), pool
        shutil.rmtree(logs)

    def _reward_model(self, stack: ExitStack) -> Rate:
        """It needs no engine, and runs in this process."""
        config = self._config
        own = self._config.roles["verifier"]
        settings = replace(
            own, frozen=True, lora_rank=0, recompute_layers=0, micro_batch_tokens=own.micro_batch_tokens or 4096
        )
        world = stack.enter_context(alone(config.run))
        with_reference = config.holds_reference("verifier")
        policy = Policy(
            self.sources["verifier"], settings, world, with_reference=with_reference, reference=self._reference
        )
        return make_scorer(config, ClassAverages(), {"verifier": policy}, self.prompters).probabilities


def _with_sequences(config: Config) -> Config:
    return config.changed({"engine.max_sequences": config.engine.max_sequences or _SEQUENCES})


def cache_sizes(config: Config, sources: Mapping[Role, ModelSource], hardware: Hardware) -> dict[Role, int]:
    """On each device. The roles share equally what their weights leave."""
    config = _with_sequences(config)
    split = config.engine.tensor_parallel
    roles = [Footprint(config, role, Shape(source.config), hardware, 1) for role, source in sources.items()]
    held = sum(role.weights * hardware.value_bytes / split + role.decoding_buffers for role in roles)
    if config.scorer.rates and "verifier" in sources:  # it has no cache, but PRIME has its reference
        scorer = roles.pop(list(sources).index("verifier"))
        held += scorer.weights * hardware.value_bytes if config.holds_reference("verifier") else 0
    share = (_USABLE * hardware.device_bytes - held) / max(1, len(roles)) / (1 if hardware.paged_cache else 2)
    sizes = {}
    for role in roles:
        if role.shape.config.num_attention_heads % split:
            raise InputError(f"engine.tensor_parallel = {split} does not divide the {role.role}'s heads: change it")
        one = role.sequence_cache / min(split, role.shape.kv_heads)
        most = config.engine.max_sequences * one if hardware.gpu else max(one, _CPU_CACHE)
        size = role.settings.cache_gib * GIB or min(share, most)
        if size < one:
            raise InputError(
                f"the {role.role} leaves no room for one sequence in {hardware.device_bytes / GIB:.0f} GiB: raise "
                f"engine.tensor_parallel, or leave {role.role}.cache_gib at 0"
            )
        sizes[role.role] = int(size)
    return sizes
