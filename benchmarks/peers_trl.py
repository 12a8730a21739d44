"""TRL's side of benchmarks.peers: a GRPOTrainer that takes one step each time that it is told to.

It runs in a process of its own, since TRL's vLLM takes the default process group and never gives its memory back.
"""

import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.update import FIXED_WEIGHTS, MatmulCounter, perturb_weights
from benchmarks.workload import GROUP_SIZE
from tango_fast.engines.client import child_environment
from tango_fast.engines.spec import EngineKind
from tango_fast.model.source import ModelSource
from tango_fast.records import Completion, Group, Response
from tango_fast.runtime.devices import Compute, synchronize
from tango_fast.runtime.processes import Worker, redirect_output

TRL = "TRL"
BETA = 0.001
MAX_TURNS = 60


@dataclass(frozen=True)
class Setup:
    """The model, prompts, response lengths and engine that both trainers are given."""

    source: ModelSource
    prompts: list[str]  # These consist of capital letters, which are one token each.
    lengths: list[int]  # These are the lengths of the first prompt's responses, then the second's, and so on.
    compute: Compute
    engine: EngineKind
    folder: Path


class StepTime(NamedTuple):
    """The duration of one training step."""

    seconds: float
    sampling: float  # This part includes sending the weights to the engine.

    @property
    def update(self) -> float:
        return self.seconds - self.sampling


Times = dict[tuple[str, int], StepTime]  # The key is a trainer and its micro-batch size.


@dataclass(frozen=True)
class FirstStep:
    """What TRL sampled and computed in its first step, which is also its warm-up."""

    groups: list[Group]
    gradient: list[Tensor]
    flops: int  # This counts the matmuls of the update.

    def save(self, folder: Path) -> Path:
        path = folder / f"first-step-{os.getpid()}.pt"
        torch.save(self, path)
        return path


def time_trl_steps(setup: Setup, micro_batch: int, on_first_step: Callable[[FirstStep], None]) -> harness.Turns[Times]:
    """Start TRL with micro-batches of this many sequences, report its first step, and time one more step per turn."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    offline = {"USE_HUB_KERNELS": "NO"}  # On a GPU transformers would download kernels. TRL uses Liger's instead.
    worker = Worker(_train, setup, micro_batch, env=child_environment(setup.compute.device) | rendezvous | offline)
    try:
        on_first_step(torch.load(worker.connection.recv(), weights_only=False, mmap=True))
        while True:
            began = time.perf_counter()
            worker.connection.send(None)
            sampling = worker.connection.recv()  # The worker waits for its device before it replies.
            yield {(TRL, micro_batch): StepTime(time.perf_counter() - began, sampling)}
    except EOFError:
        raise SystemExit(f"TRL failed:\n{(setup.folder / 'trl.log').read_text()[-3000:]}") from None
    finally:
        worker.kill()


def _train(parent: Connection, setup: Setup, micro_batch: int) -> None:
    """Run TRL's training loop, and after each step report to the parent and wait until it asks for the next.

    The first report is the path of a saved `FirstStep`, whose gradient is too large to send through a socket quickly.
    Each later one is the seconds that the step spent sampling.
    """
    redirect_output(setup.folder / "trl.log")
    if setup.engine == "vllm" and setup.compute.device.type == "cpu":
        _configure_cpu_vllm()
    from transformers import TrainerCallback

    tokenizer = setup.source.tokenizer()
    groups: list[Group] = []
    gradient: list[Tensor] = []
    sampling_seconds: list[float] = []
    counter = MatmulCounter()
    counting = ExitStack()

    def timed_generate(prompts: list[Any]) -> Any:
        outputs = []
        sampling_seconds.append(harness.time_call(lambda: outputs.append(generate(prompts)), setup.compute.device))
        if not gradient:  # Count the FLOPs of the first step, from here until its optimizer step.
            counting.enter_context(counter)
        return outputs[0]

    def reward(prompts: Sequence[str], completion_ids: Sequence[list[int]], **_: Any) -> list[float]:
        if list(map(len, completion_ids)) != setup.lengths or prompts[::GROUP_SIZE] != setup.prompts:
            raise SystemExit("TRL did not sample the scripted prompts and lengths")
        completions = [Completion(np.array(ids, np.int32), np.zeros(len(ids), np.float32)) for ids in completion_ids]
        responses = [Response(completion, float(completion.tokens.sum() % 2)) for completion in completions]
        for index, prompt in enumerate([] if groups else setup.prompts):
            members = tuple(responses[index * GROUP_SIZE : (index + 1) * GROUP_SIZE])
            groups.append(Group(index, np.array(tokenizer.encode(prompt), np.int32), members))
        return [response.reward for response in responses]

    class Reporter(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
            counting.close()
            if not gradient:
                gradient.extend(parameter.grad.to("cpu", copy=True) for parameter in model.parameters())

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            synchronize(setup.compute.device)
            is_first = state.global_step == 1
            first_step = FirstStep(groups, gradient, counter.flops)
            parent.send(first_step.save(setup.folder) if is_first else sampling_seconds[-1])
            parent.recv()

    trainer = _build_trainer(setup, micro_batch, tokenizer, reward, Reporter())
    generate = trainer._generate
    trainer._generate = timed_generate
    trainer.train()


def _build_trainer(setup: Setup, micro_batch: int, tokenizer: Any, reward: Callable[..., Any], callback: Any) -> Any:
    """Return a GRPOTrainer that computes the same update as ours, and samples responses of the scripted lengths."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, LogitsProcessorList, PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    on_gpu = setup.compute.device.type == "cuda"
    longest_prompt = max(map(len, setup.prompts))
    eos_positions = torch.tensor(setup.lengths, device=setup.compute.device) + longest_prompt - 1

    def force_lengths(ids: Tensor, scores: Tensor) -> Tensor:
        scores[:, tokenizer.eos_token_id] = torch.where(eos_positions == ids.shape[1], 1e4, -torch.inf)
        return scores

    settings = GRPOConfig(
        output_dir=str(setup.folder / "trl"),
        max_steps=1 + MAX_TURNS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(setup.lengths) // micro_batch,
        use_vllm=setup.engine == "vllm",
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=0.15,  # This holds the whole batch, and leaves room for larger micro-batches.
        vllm_max_model_length=longest_prompt + max(setup.lengths),
        vllm_importance_sampling_correction=False,  # It would cost TRL a pass that ours does not make.
        num_generations=GROUP_SIZE,
        max_completion_length=max(setup.lengths),
        beta=BETA,
        loss_type="dapo",  # This takes the mean over all the batch's tokens.
        use_bias_correction_kl=False,
        learning_rate=FIXED_WEIGHTS.lr,
        max_grad_norm=FIXED_WEIGHTS.grad_clip,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        use_liger_kernel=setup.compute.layers == "liger",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        shuffle_dataset=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(setup.source.folder, dtype=torch.float32)
    perturb_weights(model)
    model.generate = partial(model.generate, logits_processor=LogitsProcessorList([force_lengths]))
    data = Dataset.from_dict({"prompt": setup.prompts * (1 + MAX_TURNS)})
    trainer = GRPOTrainer(model, reward, settings, train_dataset=data, processing_class=tokenizer, callbacks=[callback])
    if setup.engine == "vllm":
        _force_vllm_lengths(trainer.vllm_generation.llm, setup.lengths)
    trainer.remove_callback(PrinterCallback)
    return trainer


def _configure_cpu_vllm() -> None:
    """Give vLLM the kernels and options that its CPU build needs, for which TRL has no settings."""
    import vllm

    import tango_fast.engines.vllm_worker  # noqa: F401  Importing it loads the kernels.

    vllm.LLM = partial(vllm.LLM, dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**28)


def _force_vllm_lengths(llm: Any, lengths: Sequence[int]) -> None:
    """Patch `llm.generate`, so that its responses have exactly these lengths."""
    generate = llm.generate

    def generate_lengths(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
        per_prompt = [sampling_params.clone() for _ in prompts]
        for params, length in zip(per_prompt, lengths, strict=True):
            params.max_tokens = length
            params.ignore_eos = True
            params.stop_token_ids = []
        return generate(prompts, sampling_params=per_prompt, **options)

    llm.generate = generate_lengths
