"""The tiny last-letter models: built from nothing, and warm-started on a noisy teacher."""

import fcntl
import hashlib
import logging
import random
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from tango_fast import letters
from tango_fast.config import Config, GeneratorConfig, Role, RoleConfig, RunConfig, VerifierConfig
from tango_fast.data.store import cache_folder
from tango_fast.errors import RunError
from tango_fast.model import synthetic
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
        synthetic.write_random_model(Path(scratch), "llama", derive_seed(seed, role))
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
                examples.append(example(prompt, prompter.codec.encode([text + synthetic.EOS])))
            return examples

        settings = RoleConfig(lr=_RATE, beta2=0.95, micro_batch_tokens=16384, recompute_layers=0)
        policy = Policy(source, settings, world, with_reference=False)
        fine_tune(policy, batch_at, _STEPS)
        policy.save(folder)


def cached_model(role: Role) -> Path:
    """The warm start of seed 0, made on first use. Editing the recipe makes a new one."""
    sources = (Path(file).read_bytes() for file in (__file__, letters.__file__, synthetic.__file__))
    recipe = hashlib.sha256(b"".join(sources)).hexdigest()[:12]
    cache = cache_folder() / f"letters-{recipe}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # torchrun's ranks all come here at once
        folders: dict[Role, Path] = {"generator": cache / "generator", "verifier": cache / "verifier"}
        if missing := {name: folder for name, folder in folders.items() if not folder.exists()}:
            log.info("warm-starting the built-in models into %s; this happens once", cache)
            warm_start(missing, seed=0)
    return folders[role]
