"""The tiny last-letter models: built from nothing, and warm-started on a noisy teacher."""

import fcntl
import hashlib
import logging
import os
import random
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from tango_fast import letters
from tango_fast.config import Config, GeneratorConfig, Role, RoleConfig, RunConfig, VerifierConfig
from tango_fast.errors import RunError
from tango_fast.model.source import find_model
from tango_fast.policy import Policy
from tango_fast.prompts import Prompter
from tango_fast.ranks import alone
from tango_fast.records import Group
from tango_fast.schedule import derive_seed
from tango_fast.sft import example, fine_tune
from tango_fast.workers import Worker

log = logging.getLogger(__name__)

_STEPS, _BATCH, _RATE = 700, 32, 3e-3
_EOS = "<|end|>"


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in letters.PIECES])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_EOS, pad_token=_EOS)


def write_random_model(folder: Path, seed: int) -> None:
    tokenizer = tiny_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,  # the smallest that vLLM takes
        max_position_embeddings=8192,
        initializer_range=0.06,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    disable_progress_bar()
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def warm_start(folders: Mapping[Role, Path], seed: int) -> None:
    """Train the roles side by side, on one core each."""
    workers = [Worker(f"{__name__}:_warm_start", role, folder, seed) for role, folder in folders.items()]
    for worker in workers:
        if worker.process.wait():
            raise RunError(f"the warm start {worker.ending()}; its output is above")


def _warm_start(parent: Connection, role: Role, folder: Path, seed: int) -> None:
    template = letters.NAME
    config = Config(generator=GeneratorConfig(template=template), verifier=VerifierConfig(template=template))
    rng = random.Random(derive_seed(seed, role))
    problems = letters.problems("train", _STEPS * _BATCH, derive_seed(seed, role))
    with tempfile.TemporaryDirectory() as scratch, alone(RunConfig(device="cpu")) as world:
        torch.set_num_threads(1)
        write_random_model(Path(scratch), derive_seed(seed, role))
        source = find_model(scratch)
        prompter = Prompter(config, role, source.tokenizer(), source.stop_ids)

        def batch_at(step: int) -> list[Group]:
            examples = []
            for problem in problems[step * _BATCH : (step + 1) * _BATCH]:
                solution, verification = letters.teach(problem, rng)
                if role == "generator":
                    prompt, text = prompter.ask_to_solve(problem.question), solution
                else:
                    prompt, text = prompter.ask_to_verify(problem.question, solution), verification
                examples.append(example(prompt, prompter.codec.encode([text + _EOS])))
            return examples

        settings = RoleConfig(lr=_RATE, beta2=0.95, recompute_layers=0)
        policy = Policy(source, settings, world, with_reference=False)
        fine_tune(policy, batch_at, _STEPS)
        policy.save(folder)


def cached_model(role: Role) -> Path:
    """The warm start of seed 0, made on first use. Editing the recipe makes a new one."""
    recipe = hashlib.sha256(Path(__file__).read_bytes() + Path(letters.__file__).read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tango_fast" / f"letters-{recipe}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # torchrun's ranks all come here at once
        folders: dict[Role, Path] = {"generator": cache / "generator", "verifier": cache / "verifier"}
        if missing := {name: folder for name, folder in folders.items() if not folder.exists()}:
            log.info("warm-starting the built-in models into %s; this happens once", cache)
            warm_start(missing, seed=0)
    return folders[role]
