"""The test that decides whether a model is supported, in place of a list of families.

On packed sequences, a miniature of the model must give the same log-probs and gradients as plain transformers.
"""

import logging
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from tango_fast.checks.numerics import LOGPROBS, run_packed_and_stock, stock_logprobs, synthetic_groups
from tango_fast.config.schema import Role
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.torch_engine import TorchEngine
from tango_fast.errors import first_line
from tango_fast.model.decoder import Unsupported
from tango_fast.model.find import unsupported_error
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.model.synthetic import POSITIONS, THRESHOLD, miniature_config, stock_model
from tango_fast.records import Completion, Request
from tango_fast.runtime.devices import Compute

_CPU_FP32 = Compute(torch.device("cpu"), torch.float32, "torch", "sdpa", "stock")
# These sequences end on both sides of the miniature's length thresholds.
_GROUPS = synthetic_groups(THRESHOLD // 2, {2: (1, 3 * THRESHOLD), THRESHOLD: (7, 2)})
_LOGPROB_LIMIT = 2e-4
_GRADIENT_LIMIT = 1e-3  # This is relative to the norm of the expected gradient.
# This share of the largest gradient norm is allowed too, since a gradient can be 0, as that of a key's bias is.
_ROUNDING = 1e-6

_accepted_configs: set[str] = set()


def require_supported_model(info: ModelInfo, role: Role, name: str) -> None:
    """Raise `InputError` unless a miniature of the model trains and samples as it does in transformers.

    The check needs no weights, and takes about a second on a CPU. `role` and `name` appear in the error message.
    """
    # transformers would warn about the miniature's sizes and its slow kernels.
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads that wait for each other make this 20 times as slow.
    try:
        config = miniature_config(info)
        settings = config.to_json_string()
        if settings not in _accepted_configs:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                stock = stock_model(config)
                _check_training(stock)
                _check_sampling(stock)
            _accepted_configs.add(settings)
    except Exception as error:  # An unknown family's code may raise anything.
        cause = str(error) if isinstance(error, Unsupported) else f"it fails on packed sequences ({first_line(error)})"
        raise unsupported_error(f"{role}.model = {name!r}", info.config.model_type, cause) from None
    finally:
        logger.setLevel(level)
        torch.set_num_threads(threads)


def _check_training(stock: PreTrainedModel) -> None:
    """Raise `Unsupported` unless the packed decoder gives the stock model's log-probs and gradients."""
    actual, expected = run_packed_and_stock(stock, _GROUPS, _CPU_FP32)
    gap = (actual.pop(LOGPROBS) - expected.pop(LOGPROBS)).abs().max()
    if not gap <= _LOGPROB_LIMIT:
        raise Unsupported(
            f"on packed sequences its log-probs are up to {gap:.2g} from transformers', so its masks, positions or "
            "logits follow a rule that is not implemented"
        )
    rounding = _ROUNDING * max(gradient.norm() for gradient in expected.values())
    for name, _ in stock.named_parameters():
        if name not in actual:
            raise Unsupported(f"the packed path never uses its weight {name}")
        if not (actual[name] - expected[name]).norm() <= _GRADIENT_LIMIT * expected[name].norm() + rounding:
            raise Unsupported(f"on packed sequences the gradient of {name} differs from transformers'")


def _check_sampling(stock: PreTrainedModel) -> None:
    """Raise `Unsupported` unless the torch engine reports the stock model's log-probs for what it samples."""
    source = ModelSource(Path(), stock.config, (), {}, {})
    engine = TorchEngine(EngineSpec("torch", source, _CPU_FP32.device, _CPU_FP32.dtype, POSITIONS, 2, 2**30))
    engine.start_load()
    engine.load(lambda _: ((name, parameter.detach()) for name, parameter in stock.named_parameters()))
    prompts = [group.prompt for group in _GROUPS]
    for key, prompt in enumerate(prompts):
        engine.add(key, Request(prompt, key, 3 + key))
    finished: dict[int, Completion] = {}
    while len(finished) < len(prompts):
        finished.update(engine.step().finished)
    for key, sample in finished.items():
        gap = np.abs(stock_logprobs(stock, prompts[key], sample.tokens).detach().numpy() - sample.logprobs).max()
        if not gap <= _LOGPROB_LIMIT:
            raise Unsupported(f"when it samples, its log-probs are up to {gap:.2g} from transformers'")
