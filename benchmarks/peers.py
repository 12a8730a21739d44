"""A whole outcome-only GRPO step (sample, reward, reference pass, update), ours against TRL's GRPOTrainer.

Both get the same model, prompts, ragged response lengths and β, and neither recomputes activations.
Both sample with vLLM where it is installed, TRL in its colocated mode, and otherwise with torch.
TRL's first step is replayed through our update, and the gradients must agree. Ours runs in serial mode.
A pilot finds each side's fastest micro-batch size. On a CPU those two then take turns until the ratio's 95% interval
is within 10% of it. A GPU holds one side at a time, so there the pilot's turns are the result.
"""

import pickle
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import count, cycle
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.update import STILL, drift, gradient_of, matmul_counter, matmul_flops, our_update
from benchmarks.workload import GROUP_SIZE, PROBLEM, SOLUTION, TEMPLATE_TOKENS, ScriptedSampler, Workload, workload_for
from tango_fast.commands.startup.build import build_trainer
from tango_fast.commands.startup.job import Job, Models
from tango_fast.commands.startup.preflight import choose_engine, detect_hardware
from tango_fast.config.schema import AlgorithmConfig, Config, EngineConfig, GeneratorConfig, RunConfig, VerifierConfig
from tango_fast.data.store import Problems
from tango_fast.engines.client import child_environment
from tango_fast.engines.spec import EngineKind
from tango_fast.errors import InputError
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.records import Completion, Group, Problem, Response
from tango_fast.runtime.devices import Compute, choose_compute, synchronize
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.runtime.processes import Worker, redirect_output
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.policy import Policy

BETA = 0.001
TRL = "TRL"
OURS = "ours"
FEWEST_TURNS = 8
MOST_TURNS = 60
STUDENTS_T = 2.365  # for 95% and the fewest turns


class Step(NamedTuple):
    seconds: float
    sampling: float  # with the weights' way to the engine

    @property
    def update(self) -> float:
        return self.seconds - self.sampling


Times = dict[tuple[str, int], Step]  # by trainer and micro-batch size


def timed(function: Callable[..., Any], device: torch.device, times: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        results = []
        times.append(harness.seconds(lambda: results.append(function(*arguments)), device))
        return results[0]

    return call


@dataclass(frozen=True)
class Script:
    prompts: list[str]  # capital letters, one token each
    lengths: list[int]  # of each prompt's responses, in order

    @staticmethod
    def write(workload: Workload) -> "Script":
        rng = np.random.default_rng(0)

        def text(length: int) -> str:
            return "".join(map(chr, rng.integers(ord("A"), ord("Z") + 1, length)))

        template = text(round(TEMPLATE_TOKENS["generator"] * workload.scale))
        prompts = [template + text(length) for length in workload.lengths(PROBLEM, workload.problems, rng)]
        return Script(prompts, workload.lengths(SOLUTION, workload.problems * GROUP_SIZE, rng))


@dataclass(frozen=True)
class FirstStep:
    """TRL's, which also warms it up."""

    groups: list[Group]
    gradient: list[Tensor]
    flops: int  # of its update's matmuls


def run_trl(
    parent: Connection,
    source: ModelSource,
    script: Script,
    compute: Compute,
    engine: EngineKind,
    micro_batch: int,
    folder: Path,
) -> None:
    """It reports the end of each step, and waits to be told to take the next."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, LogitsProcessorList, PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = source.tokenizer()
    gpu = compute.device.type == "cuda"
    ends = torch.tensor(script.lengths, device=compute.device) + max(map(len, script.prompts)) - 1
    groups: list[Group] = []
    gradient: list[Tensor] = []
    sampling: list[float] = []
    counter = matmul_counter()
    counting = ExitStack()

    def sample(prompts: list[Any]) -> Any:
        sampled = timed(partial(GRPOTrainer._generate, trainer), compute.device, sampling)(prompts)
        if not gradient:
            counting.enter_context(counter)
        return sampled

    def end_on_cue(ids: Tensor, scores: Tensor) -> Tensor:
        scores[:, tokenizer.eos_token_id] = torch.where(ends == ids.shape[1], 1e4, -torch.inf)
        return scores

    def reward(prompts: Sequence[str], completion_ids: Sequence[list[int]], **_: Any) -> list[float]:
        if list(map(len, completion_ids)) != script.lengths or prompts[::GROUP_SIZE] != script.prompts:
            raise SystemExit("TRL did not sample the scripted prompts and lengths")
        completions = [Completion(np.array(ids, np.int32), np.zeros(len(ids), np.float32)) for ids in completion_ids]
        responses = [Response(completion, float(completion.tokens.sum() % 2)) for completion in completions]
        for index, prompt in enumerate([] if groups else script.prompts):
            members = tuple(responses[index * GROUP_SIZE : (index + 1) * GROUP_SIZE])
            groups.append(Group(index, np.array(tokenizer.encode(prompt), np.int32), members))
        return [response.reward for response in responses]

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
            counting.close()
            if not gradient:
                gradient.extend(parameter.grad.to("cpu", copy=True) for parameter in model.parameters())

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            synchronize(compute.device)
            first = state.global_step == 1
            parent.send_bytes(
                pickle.dumps(FirstStep(groups, gradient, matmul_flops(counter)) if first else sampling[-1])
            )
            parent.recv()

    settings = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=1 + MOST_TURNS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(script.lengths) // micro_batch,
        use_vllm=engine == "vllm",
        vllm_mode="colocate",
        vllm_max_model_length=max(map(len, script.prompts)) + max(script.lengths),
        vllm_importance_sampling_correction=False,  # it would cost TRL a pass that ours does not make
        num_generations=GROUP_SIZE,
        max_completion_length=max(script.lengths),
        beta=BETA,
        loss_type="dapo",  # the mean over all the batch's tokens
        use_bias_correction_kl=False,
        learning_rate=STILL.lr,
        max_grad_norm=STILL.grad_clip,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        use_liger_kernel=compute.layers == "liger",
        bf16=gpu,
        use_cpu=not gpu,
        shuffle_dataset=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)
    drift(model)
    model.generate = partial(model.generate, logits_processor=LogitsProcessorList([end_on_cue]))
    data = Dataset.from_dict({"prompt": script.prompts * (1 + MOST_TURNS)})
    trainer = GRPOTrainer(
        model, reward_funcs=reward, args=settings, train_dataset=data, processing_class=tokenizer, callbacks=[Watch()]
    )
    if engine == "vllm":
        _script_vllm(trainer.vllm_generation.llm, script)
    trainer._generate = sample
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def _script_vllm(llm: Any, script: Script) -> None:
    generate = llm.generate

    def scripted(prompts: list[Any], sampling_params: Any, **more: Any) -> Any:
        each = [sampling_params.clone() for _ in prompts]
        for parameters, length in zip(each, script.lengths, strict=True):
            parameters.max_tokens = length
            parameters.ignore_eos = True
            parameters.stop_token_ids = []
        return generate(prompts, sampling_params=each, **more)

    llm.generate = scripted


def serve_trl(
    parent: Connection,
    source: ModelSource,
    script: Script,
    compute: Compute,
    engine: EngineKind,
    size: int,
    folder: Path,
) -> None:
    """In a process of its own, since TRL's vLLM takes the default process group and never gives its memory back."""
    redirect_output(folder / "trl.log")
    if engine == "vllm" and compute.device.type == "cpu":  # TRL has no settings for what vLLM's CPU build needs
        import vllm

        from tango_fast.engines.vllm_engine import load_cpu_kernels

        load_cpu_kernels()
        vllm.LLM = partial(vllm.LLM, dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**28)
    run_trl(parent, source, script, compute, engine, size, folder)


def trl_steps(
    source: ModelSource,
    script: Script,
    compute: Compute,
    engine: EngineKind,
    size: int,
    folder: Path,
    keep: Callable[[FirstStep], None],
) -> harness.Turns[Times]:
    from benchmarks import peers  # by its module's name, which the child can import

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    arguments = source, peers.Script(script.prompts, script.lengths), compute, engine, size, folder
    offline = {"USE_HUB_KERNELS": "NO"}  # on a GPU transformers would download kernels; TRL has Liger's
    env = child_environment(compute.device) | meeting | offline
    worker = Worker(peers.serve_trl, *arguments, env=env)

    sampling = []

    def step() -> None:
        worker.connection.send(None)
        sampling.append(worker.connection.recv())

    try:
        keep(worker.connection.recv())
        while True:  # on the host's clock: the worker waits for its own device
            yield {(TRL, size): Step(harness.seconds(step, torch.device("cpu")), sampling[-1])}
    except EOFError:
        raise SystemExit(f"TRL failed:\n{(folder / 'trl.log').read_text()[-3000:]}") from None
    finally:
        worker.kill()


def our_steps(
    world: World,
    source: ModelSource,
    script: Script,
    engine: EngineKind,
    budgets: Sequence[int],
    folder: Path,
    check: Callable[[Policy, AlgorithmConfig], None],
) -> harness.Turns[Times]:
    """A turn is a step at each micro-batch size."""
    template = folder / "template.txt"
    template.write_text("{problem}")
    lengths = cycle(script.lengths)
    numbers = count(1)
    generator = GeneratorConfig(template=str(template), lr=STILL.lr, grad_clip=STILL.grad_clip, recompute_layers=0)
    generator = replace(
        generator, max_prompt_tokens=max(map(len, script.prompts)), max_response_tokens=max(script.lengths)
    )
    algorithm = AlgorithmConfig(problems=len(script.prompts), kl_coef=BETA, entropy_coef=0.0)
    run = RunConfig(str(folder), processes=1)
    config = Config(run, generator=generator, verifier=VerifierConfig(enabled=False), algorithm=algorithm)
    config = config.with_overrides({"schedule.mode": "serial", "engine.speculation": False})  # TRL drafts nothing.
    problems = [Problem(prompt, "0") for prompt in script.prompts]
    prompter = Prompter(config, "generator", source.tokenizer(), ())
    plan = require_fitting_plan(
        config,
        {"generator": ModelInfo(source.config)},
        detect_hardware(config.with_overrides({"engine.kind": engine}))[1],
    )
    endless = replace(source, stop_ids=())
    job = Job(
        config,
        Problems.store(problems),
        Models({"generator": endless}, {"generator": prompter}, engine, plan),
        config.hooks,
    )
    with build_trainer(world, job) as trainer:
        policy = trainer.policies["generator"]
        samplers = trainer.rollouts.workers.samplers
        samplers["generator"] = ScriptedSampler(**vars(samplers["generator"]), length=lambda seed: next(lengths))
        drift(policy.model)
        policy.plan = replace(policy.plan, micro_batch_tokens=budgets[0])
        check(policy, algorithm)

        def step(budget: int) -> Step:
            policy.plan = replace(policy.plan, micro_batch_tokens=budget)
            trainer.trace.take()
            began = time.perf_counter()
            tokens = trainer.step(next(numbers)).stats.tokens  # Its last lines wait for the device.
            seconds = time.perf_counter() - began
            if tokens != sum(script.lengths):
                raise SystemExit("our engine did not sample the scripted lengths")
            return Step(seconds, seconds - trainer.trace.take().seconds["update"])

        step(budgets[0])
        while True:
            yield {(OURS, size): step(size) for size in budgets}


@dataclass
class Agreement:
    """Replays TRL's first step through our update."""

    first: FirstStep | None = None
    error: float = 0.0
    flops: dict[str, int] = field(default_factory=dict)

    def keep(self, first: FirstStep) -> None:
        self.first = first
        self.flops[TRL] = first.flops

    def check(self, policy: Policy, algorithm: AlgorithmConfig) -> None:
        assert self.first
        with matmul_counter() as counter:
            found = gradient_of(policy, partial(our_update, policy, self.first.groups, algorithm, 0.0))
        self.flops[OURS] = matmul_flops(counter)
        # In fp32, what is left comes from TRL adding 1e-4 to a group's std where the paper adds 1e-6.
        limit = 1e-3 if policy.world.compute.dtype == torch.float32 else 0.1
        self.error = harness.require_same(TRL, found, self.first.gradient, limit)


def fastest(turns: Mapping[str, Sequence[Times]], trainer: str) -> tuple[int, list[Step]]:
    """The micro-batch size that has the best median, and its steps."""
    steps = {key[1]: [turn[key] for turn in each] for each in turns.values() for key in each[0] if key[0] == trainer}
    return min(steps.items(), key=lambda item: median(step.seconds for step in item[1]))


def ratios(turns: Mapping[str, Sequence[Times]], part: str = "seconds") -> list[float]:
    pairs = zip(fastest(turns, TRL)[1], fastest(turns, OURS)[1], strict=True)
    return [getattr(theirs, part) / getattr(ours, part) for theirs, ours in pairs]


def interval(turns: Mapping[str, Sequence[Times]]) -> list[float] | None:
    """Of the ratios' geometric mean."""
    logs = np.log(ratios(turns))
    if len(logs) < FEWEST_TURNS:
        return None
    margin = STUDENTS_T * logs.std(ddof=1) / len(logs) ** 0.5
    return np.exp([logs.mean() - margin, logs.mean() + margin]).tolist()


def settled(turns: Mapping[str, Sequence[Times]]) -> bool:
    low, high = interval(turns) or (1, np.inf)
    return high / low <= 1.1


def figures_of(turns: Mapping[str, Sequence[Times]], flops: Mapping[str, int]) -> dict[str, Any]:
    rows = []
    for trainer, unit in ((TRL, "sequences"), (OURS, "tokens")):
        size, steps = fastest(turns, trainer)
        row = {"trainer": trainer, "micro_batch": f"{size} {unit}", "update_tflop": flops[trainer] / 1e12}
        for part in ("seconds", "sampling", "update"):
            row |= harness.median_and_range(part, [getattr(step, part) for step in steps])
        rows.append(row)
    return (
        {"rows": rows, "turns": len(steps), "trl_ratio_interval": interval(turns)}
        | harness.median_and_range("trl_ratio", ratios(turns))
        | harness.median_and_range("sampling_ratio", ratios(turns, "sampling"))
        | harness.median_and_range("update_ratio", ratios(turns, "update"))
    )


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--engine", choices=["auto", "torch", "vllm"], default="auto")
    arguments = parser.parse_args()
    compute = choose_compute(RunConfig())
    if not find_spec("trl"):
        raise SystemExit("TRL is not installed, so there is nothing to compare with: pip install '.[bench]'")
    try:
        engine = choose_engine(EngineConfig(arguments.engine), compute)
    except InputError as fault:
        raise SystemExit(f"error: {fault}") from None
    workload = workload_for(compute, arguments.quick)
    sizes = [5] if arguments.quick else [2, 5, 10, 20]
    budgets = workload.budgets
    if compute.device.type == "cuda":  # neither side could hold more without recomputation, and time is short
        workload = workload if arguments.quick else replace(workload, problems=8, scale=1 / 3)
        sizes = [5] if arguments.quick else [5, 10]
        budgets = budgets[:2]
    agreement = Agreement()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = workload.model(folder / "model", compute)
        script = Script.write(workload)

        def entrants(sizes: Sequence[int], budgets: Sequence[int]) -> dict[str, harness.Turns[Times]]:
            theirs = {str(n): trl_steps(source, script, compute, engine, n, folder, agreement.keep) for n in sizes}
            return theirs | {OURS: our_steps(world, source, script, engine, budgets, folder, agreement.check)}

        turns = harness.take_turns(entrants(sizes, budgets), compute.device, 1 if arguments.quick else harness.TURNS)
        if compute.device.type == "cpu" and not arguments.quick:
            finalists = entrants([fastest(turns, TRL)[0]], [fastest(turns, OURS)[0]])
            turns = harness.take_turns(finalists, compute.device, MOST_TURNS, settled)
    figures = figures_of(turns, agreement.flops)
    title = f"A GRPO step: {workload.name}, {workload.problems} problems x {GROUP_SIZE}, lengths x {workload.scale:.3g}"
    harness.print_table(f"{title}; both sample with {engine}", figures["rows"])
    shown = {name: figure for name, figure in figures.items() if name != "rows"}
    harness.print_table("TRL's time over ours", [shown])
    print(f"The gradients differ by {agreement.error:.1e}.")
    figures |= {"model": workload.name, "engine": engine, "gradient_error": agreement.error}
    harness.finish(arguments, compute, figures | {"response_tokens": sum(script.lengths)})


if __name__ == "__main__":
    main()
