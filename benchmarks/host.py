"""What our own Python costs in one generator step of the 7B recipe, on one rank of 8. No model runs.

The rank reads its own 160 solutions and their verifications on its event loop, while the engines decode. For all 256
groups it then pools, credits, balances and logs on its main thread. That, and the engine's watching for a stop text,
is counted as if the device waited for it.
Times are the process's CPU time, the median of several steps. Grading and vLLM's own Python are left out.
"""

import json
import pickle
import random
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from benchmarks import harness
from benchmarks.workload import parse_at_once
from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.algorithm.schedule import plan_step
from tango_fast.checkpoint.folder import append_rows
from tango_fast.config.schema import Config, Role, RunConfig
from tango_fast.engines.spec import StopTexts
from tango_fast.model.attention import Varlen
from tango_fast.model.find import QWEN_7B
from tango_fast.model.info import ModelInfo
from tango_fast.model.packing import PackedBatch
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.plan import Plan, RolePlan
from tango_fast.planning.lengths import expected_lengths
from tango_fast.records import (
    Completion,
    FinishedEpisodes,
    Grade,
    ParsedSolution,
    Problem,
    Request,
    StepPlan,
    StepResult,
)
from tango_fast.reporting.metrics import learning_metrics, sample_rows, speed_metrics
from tango_fast.rollout.episodes import Rollout, RolloutWorkers, Sampler
from tango_fast.rollout.event_loop import EventLoop
from tango_fast.rollout.requests import RequestTable
from tango_fast.runtime.devices import choose_compute, upload
from tango_fast.runtime.trace import Trace
from tango_fast.scorers.verifier import VerifierScorer
from tango_fast.text.parsing import VERIFICATION_END, as_solution
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.update import Update
from tango_kernels import PolicyLoss

RANKS = 8
STEPS = 5  # that are timed, after one that warms up
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HIDDEN = "event loop: text and requests"
_MADE_UP = (
    "Multiplying both sides by {} and collecting the terms gives \\(x^2 + {}x = {}\\), whose roots we can now compare.",
    "The area of the triangle is \\[ \\frac{{{}}}{{{}}} \\cdot \\sqrt{{3}} ≈ {}, \\] since its height is known.",
    "There are {} ways to choose the first pair, and {} for the second, which leaves {} cases that must be counted.",
)


@cache
def seven_billion() -> ModelInfo:
    return ModelInfo(AutoConfig.for_model("qwen2", **QWEN_7B))


def paragraphs(files: Sequence[Path]) -> list[str]:
    """The steps of ProcessBench's solutions, or without files made-up ones of their mean length."""
    if files:
        return [step for file in files for row in json.loads(file.read_bytes()) for step in row["steps"]]
    rng = random.Random(0)
    return [" ".join(each.format(*rng.sample(range(999), 3)) for each in rng.sample(_MADE_UP, 2)) for _ in range(999)]


def written(config: Config, prompter: Prompter, pool: Sequence[str], seed: int) -> dict[Role, str]:
    """A well-formed solution and its verification, with the recipe's lengths."""
    rng = random.Random(seed)
    steps: list[str] = []
    left = expected_lengths(config, "generator").sample(seed)
    while left > 0:
        steps.append(rng.choice(pool))
        left -= len(prompter.encode_response(f"<step>{steps[-1]}</step>\n"))
    checks = [f"<step>{step[:-60]} \\boxed{{{rng.choice(['correct', 'incorrect'])}}}</step>" for step in steps]
    final = "<final_verification>\\boxed{correct}" + VERIFICATION_END
    return {
        "generator": as_solution([*steps[:-1], steps[-1] + " \\boxed{1}"], "tags"),
        "verifier": f"<step_verification>{''.join(checks)}</step_verification>{final}",
    }


class InstantEngine:
    """Answers with prepared completions, in order, through the pickling that a real engine's socket needs."""

    def __init__(self, prompter: Prompter, texts: Sequence[str]) -> None:
        samples = map(prompter.encode_response, texts)
        self._answers = iter([pickle.dumps(Completion(ids, np.zeros(len(ids), np.float32))) for ids in samples])

    def submit_all(self, futures: Mapping[Request, Future[Completion]]) -> None:
        pickle.dumps(list(futures))
        for future in futures.values():
            future.set_result(pickle.loads(next(self._answers)))


class InstantPolicy:
    """Prepares a micro-batch as a GPU's policy does, and computes nothing."""

    has_reference = True
    lr = 0.0

    def __init__(self, config: Config, shape: ModelInfo, world: Any) -> None:
        self.settings = config.generator
        self.plan = RolePlan(config.generator.micro_batch_tokens)
        self.model_info = shape
        self.world = world

    def to_device(self, batch: PackedBatch) -> Tensor:
        device = self.world.compute.device
        Varlen(batch.segments, device, print)
        return [upload(ids.astype(np.int64), device) for ids in (batch.tokens, batch.positions, batch.targets)][-1]

    def logprobs(self, targets: Tensor, of_reference: bool = False) -> Tensor:
        return torch.zeros(len(targets))

    def clipped_loss(self, advantages: Tensor, **_: Any) -> None:
        pass

    def backward(self, targets: Tensor, loss: None) -> PolicyLoss:
        return PolicyLoss(torch.zeros(()), *torch.zeros(4, len(targets)))

    def step(self, count: float) -> float:
        return 1.0


def grade(problem: Problem, response: ParsedSolution) -> Future[Grade]:
    future = Future[Grade]()
    future.set_result(Grade(len(response.text) % 2))
    return future


def roll_out(
    config: Config, plan: StepPlan, problems: Sequence[Problem], world: Any, samplers: dict[Role, Sampler]
) -> FinishedEpisodes:
    graders: Any = SimpleNamespace(grade=grade, parse=parse_at_once)
    with closing(EventLoop()) as loop:
        workers = RolloutWorkers(samplers, graders, loop, lambda *_: problems)
        requests = RequestTable(world.rank, workers.engines, {}, loop.notify)
        rollout = Rollout(config, plan, Plan(world.size, world.size), workers, requests)
        loop.call(rollout.start)
        for role in samplers:
            loop.call(partial(requests.release, role, [plan.step]))
        while loop.call(lambda: rollout.unfinished):
            loop.wait(0.1)
        return loop.call(rollout.take_finished)


def watch(stops: StopTexts, own: FinishedEpisodes) -> None:
    """As the verifier's engine does after every pass."""
    for attempt in (attempt for episode in own.episodes for attempt in episode.attempts):
        for verification in attempt.verifications:
            tokens: list[int] = []
            for seen, token in enumerate(verification.completion.tokens.tolist()):
                tokens.append(token)
                stops.cut(VERIFICATION_END, tokens, seen)


def timed_step(
    config: Config, step: int, prompters: Mapping[Role, Prompter], stops: StopTexts, pool: Sequence[str], folder: Path
) -> tuple[dict[str, float], Mapping[str, Any]]:
    """The seconds of each stage, and the step's metrics."""
    seconds = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        began = time.process_time()
        yield
        seconds[name] = time.process_time() - began

    plan = plan_step(config, step)
    shape = seven_billion()
    world: Any = SimpleNamespace(rank=0, size=RANKS, compute=choose_compute(RunConfig(device="cpu")))
    world.gather = lambda value: [value] * RANKS
    world.sum = lambda values: values * RANKS
    count = config.algorithm.problems // RANKS * plan.solutions
    texts = [written(config, prompters["generator"], pool, step * count + n) for n in range(count)]
    problems = [Problem(question, "1") for question in random.Random(step).sample(pool, config.algorithm.problems)]
    samplers = {}
    for role, prompter in prompters.items():
        engine: Any = InstantEngine(prompter, [each[role] for each in texts])
        samplers[role] = Sampler(config.roles[role], prompter, engine)

    with stage(HIDDEN):
        own = roll_out(config, plan, problems, world, samplers)
    with stage("watching for the stop text"):
        watch(stops, own)
    with stage("pickling"):
        sent = pickle.dumps(own)
        pooled = FinishedEpisodes.merge(
            [pickle.loads(sent) for _ in range(RANKS)]
        )  # the other ranks' are copies of its own
    episodes = [replace(episode, index=index) for index, episode in enumerate(pooled.episodes)]
    with stage("rewards and credit"):
        policy: Any = InstantPolicy(config, shape, world)
        update = Update(policy, config.algorithm, plan.alpha, Trace())
        update.add(VerifierScorer(config, ClassAverages()).score(plan, FinishedEpisodes(episodes, None)))
    with stage("balancing and packing"):
        while update.has_work_for(range(RANKS)):  # round by round, which costs more than all at once
            update.backward_on(range(RANKS))
        stats = update.finish()
    with stage("metrics and logs"):
        result = StepResult(
            plan, episodes, stats, {"generator": 0}, {}, groups=update.groups, advantage_params=update.params
        )
        row = learning_metrics(result)
        row |= speed_metrics(result, dict.fromkeys(prompters, shape), 1.0, [Trace().take()] * RANKS, 1.0)
        append_rows(folder / "metrics.jsonl", [row])
        append_rows(folder / "samples.jsonl", sample_rows(result, config))
    return seconds, row


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--solutions", type=Path, nargs="+", default=[], help="ProcessBench's JSON files")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # an idle thread's spinning would count as CPU time
    changes: dict[str, Any] = {"schedule.generator_warmup": 0, "schedule.verifier_warmup": 0}
    changes |= {"schedule.generator_steps": 1 + STEPS, "schedule.split": False, "generator.micro_batch_tokens": 8192}
    if arguments.quick:
        changes |= {"algorithm.problems": RANKS, "verifier.max_prompt_tokens": 2**14}  # a token is then a byte
    config = Config().with_overrides(changes)
    tokenizer = tiny_tokenizer() if arguments.quick else AutoTokenizer.from_pretrained(arguments.tokenizer)
    prompters = {role: Prompter(config, role, tokenizer, (tokenizer.eos_token_id,)) for role in config.roles}
    source: Any = SimpleNamespace(tokenizer=lambda: tokenizer)
    stops = StopTexts(source)
    pool = paragraphs(arguments.solutions)
    with tempfile.TemporaryDirectory() as folder:
        steps = [timed_step(config, step, prompters, stops, pool, Path(folder)) for step in range(1, 2 + STEPS)][1:]
    times = [seconds for seconds, _ in steps]
    rows = [{"stage": name, "seconds": median(each[name] for each in times)} for name in times[0]]
    figures = {
        "seconds": median(sum(each.values()) for each in times),
        "exposed_seconds": median(sum(each.values()) - each[HIDDEN] for each in times),
    }
    for name in ("groups_sampled", "solution_tokens", "verification_tokens", "verification_usable"):
        figures[name] = median(row[name] for _, row in steps)
    harness.print_table(f"Our own Python in a generator step, on one rank of {RANKS}", rows)
    print(
        "\nIn all {seconds:.2f} s, of which {exposed_seconds:.2f} s are not hidden behind decoding.".format(**figures)
    )
    harness.finish(arguments, choose_compute(RunConfig(device="cpu")), figures | {"rows": rows})


if __name__ == "__main__":
    main()
