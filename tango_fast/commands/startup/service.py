"""Runs models for the commands that do not train. With no trainer, the engines load their weights from files."""

import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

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
from tango_fast.model.source import ModelSource
from tango_fast.records import Completion, Request
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import single_process_world, threads_per_process
from tango_fast.runtime.status import activity, track
from tango_fast.runtime.trace import Trace
from tango_fast.scorers import make_scorer
from tango_fast.scorers.reward_model import RewardModel
from tango_fast.trainer.policy import Policy


@dataclass(frozen=True)
class EnginePool:
    """A copy of each role's engine on every `engine.tensor_parallel` devices of this machine."""

    engines: Mapping[Role, list[Engine]]

    def submit(self, role: Role, request: Request) -> Future[Completion]:
        """Start a request. Equal prompts go to the same engine, so that its prefix cache hits."""
        engines = self.engines[role]
        return engines[zlib.crc32(request.prompt.tobytes()) % len(engines)].submit(request)

    def sample(self, role: Role, requests: Sequence[Request]) -> list[Completion]:
        """Sample all the requests, and return their completions in order."""
        for engine in self.engines[role] if requests else ():
            engine.wait_until_started()
        futures = [self.submit(role, request) for request in requests]
        return [future.result() for future in track(futures, f"sampling from the {role}", len(futures))]


class InferenceService:
    """The engines, graders and reward model of a command that does not train.

    The constructor only checks its inputs. No weights are loaded until `started` is entered.
    """

    def __init__(self, config: Config, models: Models, hooks: Hooks) -> None:
        self._config = config
        self._models = models
        self._hooks = hooks
        uses_prime = config.scorer.copies_generator and "verifier" in models.sources
        self._reference = _find_prime_reference(config) if uses_prime else None
        plan = models.estimate.plan
        device = choose_compute(config.run).device.type
        self.description = f"{models.engine} engine, device {device}, {plan.ranks // plan.tensor_parallel} of each"

    @contextmanager
    def started(self) -> Iterator[tuple[InferenceClient, EnginePool]]:
        """Load the models for the `with` block, and yield a client for them together with their engines."""
        config = self._config
        models = self._models
        plan = models.estimate.plan
        threads = threads_per_process(config.run, plan.ranks)
        logs = Path(tempfile.mkdtemp(prefix="tango-logs-"))  # This folder is kept if an engine fails.
        log.info("%s: %s", self.description, ", ".join(f"{role} {config.roles[role].model}" for role in models.sources))
        with ExitStack() as stack:
            pool = EnginePool({role: [] for role in models.sources if role in config.sampled_roles})
            for role, engines in pool.engines.items():
                for first_device in range(0, plan.ranks, plan.tensor_parallel):
                    compute = choose_compute(config.run, first_device)
                    spec = EngineSpec.of(config, role, models.engine, models.sources[role], compute, plan)
                    spec = replace(spec, threads=threads, from_files=True)
                    engine = Engine(f"{role} engine", spec, None, logs / f"{role}-{first_device}.log", Trace())
                    engines.append(stack.enter_context(closing(engine)))
                    engine.resume(threads)
                for engine in engines if models.estimate.hardware.gpu else ():
                    engine.wait_until_started()  # vLLM measures free memory as it starts, so the roles take turns.
            graders = stack.enter_context(closing(Graders(config, self._hooks)))
            has_reward_model = config.scorer.is_reward_model and "verifier" in models.sources
            rate = self._load_reward_model(stack) if has_reward_model else None
            yield InferenceClient(config, models.prompters, graders, pool.sample, rate), pool
        shutil.rmtree(logs)

    def _load_reward_model(self, stack: ExitStack) -> Rate:
        """Load the reward model into this process, since it needs no engine, and return its scoring function."""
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


def _find_prime_reference(config: Config) -> ModelSource:
    """Find the model that a PRIME reward model started from, since its rewards are relative to that model."""
    if not config.verifier.reference:
        raise InputError("an untrained PRIME model scores nothing: give its run's folder, or verifier.reference")
    if config.verifier.reference == letters.NAME:
        make_builtin_models()
    name = resolve_model_name(config.verifier.reference, "generator")
    return find_model(name, "verifier.reference", dtype=choose_compute(config.run).dtype)


@activity("checking the models")
def prepare_inference(config: Config, roles: Sequence[Role], hooks: Hooks | None = None) -> InferenceService:
    """Check the roles' settings, models and the user's functions, and return a service that is ready to start."""
    check_roles(config, roles)
    return InferenceService(config, find_sampling_models(config, roles), hooks or inspect_grading_hooks(config))
