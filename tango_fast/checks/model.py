"""Accepts a model by proof, not by name: a miniature of it must give plain transformers' log-probs and gradients."""

import logging
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from tango_fast.checks.numerics import LOGPROBS, against_transformers, made_up_groups, stock_logprobs
from tango_fast.config.schema import Role
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.torch_engine import TorchEngine
from tango_fast.errors import first_line
from tango_fast.model.decoder import Unsupported
from tango_fast.model.find import refusal
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.model.synthetic import POSITIONS, THRESHOLD, miniature, stock_model
from tango_fast.records import Completion, Request
from tango_fast.runtime.devices import Compute

_EXACT = Compute(torch.device("cpu"), torch.float32, "torch", "sdpa", "stock")
_TREE = made_up_groups(THRESHOLD // 2, {2: (1, 3 * THRESHOLD), THRESHOLD: (7, 2)})  # on both sides of each threshold
_LOGPROB_LIMIT = 2e-4
_GRADIENT_LIMIT = 1e-3  # of a tensor's own norm
_ROUNDING = 1e-6  # of the largest tensor's, for a gradient that is 0, as a key's bias can have

_accepted: set[str] = set()


def require_supported_model(shape: ModelInfo, role: Role, name: str) -> None:
    """It needs no weights, and takes about a second of a CPU."""
    library = logging.getLogger("transformers")  # it would warn of the miniature's sizes, and of its slow kernels
    level = library.level
    library.setLevel(logging.ERROR)
    try:
        config = miniature(shape)
        settings = config.to_json_string()
        if settings not in _accepted:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                stock = stock_model(config)
                _check_training(stock)
                _check_sampling(stock)
            _accepted.add(settings)
    except Exception as error:  # an unknown family's code may raise anything
        cause = str(error) if isinstance(error, Unsupported) else f"its packed form fails ({first_line(error)})"
        raise refusal(f"{role}.model = {name!r}", shape.config.model_type, cause) from None
    finally:
        library.setLevel(level)


def _check_training(stock: PreTrainedModel) -> None:
    found, expected = against_transformers(stock, _TREE, _EXACT)
    gap = (found.pop(LOGPROBS) - expected.pop(LOGPROBS)).abs().max()
    if not gap <= _LOGPROB_LIMIT:
        raise Unsupported(
            f"on packed sequences its log-probs are up to {gap:.2g} from transformers', so its masks, positions or "
            "logits follow a rule that we do not know"
        )
    rounding = _ROUNDING * max(gradient.norm() for gradient in expected.values())
    for name, _ in stock.named_parameters():
        if name not in found:
            raise Unsupported(f"the packed path never uses its weight {name}")
        if not (found[name] - expected[name]).norm() <= _GRADIENT_LIMIT * expected[name].norm() + rounding:
            raise Unsupported(f"on packed sequences the gradient of {name} is not transformers'")


def _check_sampling(stock: PreTrainedModel) -> None:
    source = ModelSource(Path(), stock.config, (), {}, {})
    engine = TorchEngine(EngineSpec("torch", source, _EXACT.device, _EXACT.dtype, POSITIONS, 2, 2**30))
    engine.start_load()
    engine.load((name, parameter.detach()) for name, parameter in stock.named_parameters())
    prompts = [group.prompt for group in _TREE]
    for key, prompt in enumerate(prompts):
        engine.add(key, Request(prompt, key, 3 + key))
    finished: dict[int, Completion] = {}
    while len(finished) < len(prompts):
        finished.update(engine.step().finished)
    for key, sample in finished.items():
        gap = np.abs(stock_logprobs(stock, prompts[key], sample.tokens).detach().numpy() - sample.logprobs).max()
        if not gap <= _LOGPROB_LIMIT:
            raise Unsupported(f"when it samples, its log-probs are up to {gap:.2g} from transformers'")
