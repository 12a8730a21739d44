"""Measures the CPU time of our own Python in one generator step of the 7B recipe, on one rank of 8. No model runs.

The rank parses its own 160 solutions and their verifications on its event loop, while the engines decode. On its main
thread it then merges all 256 groups, computes their advantages, balances the micro-batches and writes the logs. That
work, and the engine's search for a stop text, count as exposed: as time for which the device waits.
The times are the median of several steps. Grading and vLLM's own Python are left out.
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
from benchmarks.workload import make_done_future, parse_at_once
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
from tango_fast.text.parsing import VERIFICATION_END, join_steps
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.update import Update
from tango_kernels import PolicyLoss

RANKS = 8
TIMED_STEPS = 5  # These follow one step that warms up.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HIDDEN_STAGE = "event loop: text and requests"  # This stage runs while the engines decode.
_SENTENCES = (
    "Multiplying both sides by {} and collecting the terms gives \\(x^2 + {}x = {}\\), whose roots we can now compare.",
    "The area of the triangle is \\[ \\frac{{{}}}{{{}}} \\cdot \\sqrt{{3}} ≈ {}, \\] since its height is known.",
    "There are {} ways to choose the first pair, and {} for the second, which leaves {} cases that must be counted.",
)


@cache
def model_info_7b() -> ModelInfo:
    return ModelInfo(AutoConfig.for_model("qwen2", **QWEN_7B))


def load_step_texts(files: Sequence[Path]) -> list[str]:
    """Return the steps of the solutions in ProcessBench's files, or without files, synthetic ones of similar length."""
    if files:
        return [step for file in files for row in json.loads(file.read_bytes()) for step in row["steps"]]
    rng = random.Random(0)
    return [" ".join(text.format(*rng.sample(range(999), 3)) for text in rng.sample(_SENTENCES, 2)) for _ in range(999)]


def compose_texts(config: Config, prompter: Prompter, pool: Sequence[str], seed: int) -> dict[Role, str]:
    """Return a well-formed solution and its verification, made of steps from the pool, with the recipe's lengths."""
    rng = random.Random(seed)
    steps: list[str] = []
    tokens_left = expected_lengths(config, "generator").sample(seed)
    while tokens_left > 0:
        steps.append(rng.choice(pool))
        tokens_left -= len(prompter.encode_response(f"<step>{steps[-1]}</step>\n"))
    checks = [f"<step>{step[:-60]} \\boxed{{{rng.choice(['correct', 'incorrect'])}}}</step>" for step in steps]
    final = "<final_verification>\\boxed{correct}" + VERIFICATION_END
    return {
        "generator": join_steps([*steps[:-1], steps[-1] + " \\boxed{1}"], "tags"),
        "verifier": f"<step_verification>{''.join(checks)}</step_verification>{final}",
    }


class InstantEngine:
    """An engine that returns prepared completions in order, with the pickling that a real engine's socket needs."""

    def __init__(self, prompter: Prompter, texts: Sequence[str]) -> None:
        samples = map(prompter.encode_response, texts)
        self._answers = iter([pickle.dumps(Completion(ids, np.zeros(len(ids), np.float32))) for ids in samples])

    def submit_all(self, futures: Mapping[Request, Future[Completion]]) -> None:
        pickle.dumps(list(futures))
        for future in futures.values():
            future.set_result(pickle.loads(next(self._answers)))


class InstantPolicy:
    """A policy that prepares each micro-batch as it would for a GPU, and computes nothing."""

    has_reference = True
    lr = 0.0

    def __init__(self, config: Config, model_info: ModelInfo, world: Any) -> None:
        self.settings = config.generator
        self.plan = RolePlan(config.generator.micro_batch_tokens)
        self.model_info = model_info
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
    return make_done_future(Grade(len(response.text) % 2))


def roll_out(
    config: Config, plan: StepPlan, problems: Sequence[Problem], world: Any, samplers: dict[Role, Sampler]
) -> FinishedEpisodes:
    """Run this rank's share of a step's rollout on a real event loop, and return its episodes."""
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


def search_for_stop_text(stops: StopTexts, batch: FinishedEpisodes) -> None:
    """Look for the stop text after every token of every verification, as the verifier's engine does."""
    for attempt in (attempt for episode in batch.episodes for attempt in episode.attempts):
        for verification in attempt.verifications:
            tokens: list[int] = []
            for seen, token in enumerate(verification.completion.tokens.tolist()):
                tokens.append(token)
                stops.cut(VERIFICATION_END, tokens, seen)


def time_step(
    config: Config, step: int, prompters: Mapping[Role, Prompter], stops: StopTexts, pool: Sequence[str], folder: Path
) -> tuple[dict[str, float], Mapping[str, Any]]:
    """Run the host's part of one step, and return the CPU seconds of each stage and the step's metrics."""
    seconds = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        began = time.process_time()
        yield
        seconds[name] = time.process_time() - began

    plan = plan_step(config, step)
    model_info = model_info_7b()
    world: Any = SimpleNamespace(rank=0, size=RANKS, compute=choose_compute(RunConfig(device="cpu")))
    world.gather = lambda value: [value] * RANKS
    world.sum = lambda values: values * RANKS
    count = config.algorithm.problems // RANKS * plan.solutions
    texts = [compose_texts(config, prompters["generator"], pool, step * count + n) for n in range(count)]
    problems = [Problem(question, "1") for question in random.Random(step).sample(pool, config.algorithm.problems)]
    samplers = {}
    for role, prompter in prompters.items():
        engine: Any = InstantEngine(prompter, [by_role[role] for by_role in texts])
        samplers[role] = Sampler(config.roles[role], prompter, engine)

    with stage(HIDDEN_STAGE):
        local = roll_out(config, plan, problems, world, samplers)
    with stage("watching for the stop text"):
        search_for_stop_text(stops, local)
    with stage("pickling"):  # Copies of this rank's episodes stand in for those of the other ranks.
        sent = pickle.dumps(local)
        merged = FinishedEpisodes.merge([pickle.loads(sent) for _ in range(RANKS)])
    episodes = [replace(episode, index=index) for index, episode in enumerate(merged.episodes)]
    with stage("rewards and advantages"):
        policy: Any = InstantPolicy(config, model_info, world)
        update = Update(policy, config.algorithm, plan.alpha, Trace())
        update.add(VerifierScorer(config, ClassAverages()).score(plan, FinishedEpisodes(episodes, None)))
    with stage("balancing and packing"):
        while update.has_work_for(range(RANKS)):  # This goes round by round, which costs more than all at once.
            update.backward_on(range(RANKS))
        stats = update.finish()
    with stage("metrics and logs"):
        result = StepResult(plan, episodes, stats, {"generator": 0}, {}, (), {}, update.groups, update.params)
        row = learning_metrics(result)
        row |= speed_metrics(result, dict.fromkeys(prompters, model_info), 1.0, [Trace().take()] * RANKS, 1.0)
        append_rows(folder / "metrics.jsonl", [row])
        append_rows(folder / "samples.jsonl", sample_rows(result, config))
    return seconds, row


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--solutions", type=Path, nargs="+", default=[], help="ProcessBench's JSON files")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # An idle thread's spinning would count as CPU time.
    changes: dict[str, Any] = {"schedule.generator_warmup": 0, "schedule.verifier_warmup": 0}
    changes |= {"schedule.generator_steps": 1 + TIMED_STEPS, "schedule.split": False}
    changes["generator.micro_batch_tokens"] = 8192
    if arguments.quick:
        changes |= {"algorithm.problems": RANKS, "verifier.max_prompt_tokens": 2**14}  # Each byte is a token here.
    config = Config().with_overrides(changes)
    tokenizer = tiny_tokenizer() if arguments.quick else AutoTokenizer.from_pretrained(arguments.tokenizer)
    prompters = {role: Prompter(config, role, tokenizer, (tokenizer.eos_token_id,)) for role in config.roles}
    source: Any = SimpleNamespace(tokenizer=lambda: tokenizer)
    stops = StopTexts(source)
    pool = load_step_texts(arguments.solutions)
    with tempfile.TemporaryDirectory() as folder:
        _, *steps = [time_step(config, 1 + n, prompters, stops, pool, Path(folder)) for n in range(1 + TIMED_STEPS)]
    times = [seconds for seconds, _ in steps]
    rows = [{"stage": name, "seconds": median(stages[name] for stages in times)} for name in times[0]]
    total = median(sum(stages.values()) for stages in times)
    exposed = median(sum(stages.values()) - stages[HIDDEN_STAGE] for stages in times)
    results = {"seconds": total, "exposed_seconds": exposed}
    for name in ("groups_sampled", "solution_tokens", "verification_tokens", "verification_usable"):
        results[name] = median(row[name] for _, row in steps)
    harness.print_table(f"Our own Python in a generator step, on one rank of {RANKS}", rows)
    print(f"\nThe total is {total:.2f} s, of which {exposed:.2f} s are not hidden behind decoding.")
    harness.print_footer(arguments, choose_compute(RunConfig(device="cpu")), results | {"rows": rows})


if __name__ == "__main__":
    main()
