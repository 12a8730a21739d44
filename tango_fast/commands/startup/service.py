"""Engines that read their weights from files."""

import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.commands.startup.job import Models
from tango_fast.commands.startup.models import find_sampling_models, make_builtin_models
from tango_fast.commands.startup.preflight import check_roles, resolve_model_name
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config, Role
from tango_fast.data import letters
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineSpec
from tango_fast.errors import InputError, log
from tango_fast.evaluation.client import InferenceClient, Rate
from tango_fast.grading.graders import Graders, inspect_grading_hooks
from tango_fast.model.find import find_model
from tango_fast.records import Completion, Request
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import single_process_world, threads_per_process
from tango_fast.runtime.trace import Trace
from tango_fast.scorers import make_scorer
from tango_fast.scorers.reward_model import RewardModel
from tango_fast.trainer.policy import Policy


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

    def __init__(self, config: Config, models: Models, hooks: Hooks) -> None:
        self._config = config
        self._models = models
        self._hooks = hooks
        self._reference = None
        if config.scorer.copies_generator and "verifier" in models.sources:
            if not config.verifier.reference:
                raise InputError(
                    "an untrained PRIME model scores nothing: give its run's folder, or verifier.reference"
                )
            if config.verifier.reference == letters.NAME:
                make_builtin_models()
            name = resolve_model_name(config.verifier.reference, "generator")
            self._reference = find_model(name, "verifier.reference", dtype=choose_compute(config.run).dtype)
        plan = models.estimate.plan
        device = choose_compute(config.run).device.type
        self.paths = f"{models.engine} engine, device {device}, {plan.ranks // plan.shard_ranks} of each"

    @contextmanager
    def started(self) -> Iterator[tuple[InferenceClient, EnginePool]]:
        config = self._config
        models = self._models
        plan = models.estimate.plan
        threads = threads_per_process(config.run, plan.ranks)
        logs = Path(tempfile.mkdtemp(prefix="tango-logs-"))  # kept if an engine fails
        log.info("%s: %s", self.paths, ", ".join(f"{role} {config.roles[role].model}" for role in models.sources))
        with ExitStack() as stack:
            pool = EnginePool({role: [] for role in models.sources if role in config.sampled_roles})
            for role, engines in pool.engines.items():
                for first in range(0, plan.ranks, plan.shard_ranks):
                    compute = choose_compute(config.run, first)
                    spec = EngineSpec.of(config, role, models.engine, models.sources[role], compute, plan.roles[role])
                    spec = replace(spec, threads=threads, from_files=True, devices=plan.shard_ranks)
                    engine = Engine(f"{role} engine", spec, None, logs / f"{role}-{first}.log", Trace())
                    engines.append(stack.enter_context(closing(engine)))
                    engine.resume(threads)
                for engine in engines if models.estimate.hardware.gpu else ():
                    engine.wait_until_started()  # vLLM measures free memory as it starts
            graders = stack.enter_context(closing(Graders(config, self._hooks)))
            rate = self._reward_model(stack) if config.scorer.is_reward_model and "verifier" in models.sources else None
            yield InferenceClient(config, models.prompters, graders, pool.ask, rate), pool
        shutil.rmtree(logs)

    def _reward_model(self, stack: ExitStack) -> Rate:
        """It needs no engine, and runs in this process."""
        config = self._config
        policy = Policy(
            self._models.sources["verifier"],
            replace(config.roles["verifier"], frozen=True, lora_rank=0),
            stack.enter_context(single_process_world(config.run)),
            with_reference=config.holds_reference("verifier"),
            plan=self._models.estimate.plan.roles["verifier"],
            reference=self._reference,
        )
        scorer = make_scorer(config, ClassAverages(), {"verifier": policy}, self._models.prompters)
        assert isinstance(scorer, RewardModel)
        return scorer.rate


def prepare_inference(config: Config, roles: Sequence[Role], hooks: Hooks | None = None) -> InferenceService:
    """Check the roles' settings, models and the user's functions, and return a service that is ready to start."""
    check_roles(config, roles)
    return InferenceService(config, find_sampling_models(config, roles), hooks or inspect_grading_hooks(config))


@contextmanager
def inference_client(
    config: Config, roles: Sequence[Role], loaded: InferenceClient | None
) -> Iterator[InferenceClient]:
    """Yield `loaded` if it is given, which must have these roles, and otherwise load them for the `with` block."""
    if not loaded:
        with prepare_inference(config, roles).started() as (client, _):
            yield client
        return
    missing = set(roles) - loaded.prompters.keys()
    if missing:
        raise InputError(f"this needs the {min(missing)}, which was not loaded: add it to Loaded's roles")
    yield loaded
