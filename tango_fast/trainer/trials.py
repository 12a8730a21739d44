"""Tries the user's advantage and loss functions on a few made-up tokens, before any model is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from tango_fast.algorithm.advantages import with_custom_advantages
from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.schema import Config
from tango_fast.errors import InputError
from tango_fast.model.packing import filler_batch
from tango_fast.records import Group, Problem, Response
from tango_fast.runtime.functions import call_hook, load_hook, requested_arguments
from tango_fast.runtime.redaction import describe_user_error


@contextmanager
def _refusing_failure(hook: Hook) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{hook.key} = {hook.name!r} failed ({describe_user_error(error)}): fix it") from None


def load_training_hooks(hooks: Hooks) -> Hooks:
    """Return the hooks with the user's advantage and loss functions loaded, and the arguments that they name."""

    def load(hook: Hook) -> Hook:
        with _refusing_failure(hook):
            hook = load_hook(hook)
            if not (hook.function and hook.source):
                return hook
            parameters = requested_arguments(hook.function, hook.arguments)
            return replace(hook, source=hook.source._replace(parameters=parameters))

    return replace(hooks, advantage=load(hooks.advantage), loss=load(hooks.loss))


def try_training_hooks(config: Config, hooks: Hooks, problem: Problem, solution: str) -> Hooks:
    """Refuse a loaded advantage or loss function that fails. The first is given this problem and solution.

    Return the hooks without the loaded functions, since each rank loads them again from their sources.
    """
    trained = [role for role in config.sampled_roles if not config.roles[role].frozen]
    if hooks.advantage:
        sample = filler_batch().responses[0].completion
        responses = Response(sample, 1.0, text=solution), Response(sample, text=solution)
        with _refusing_failure(hooks.advantage):
            group = Group(0, sample.tokens, responses, problem=problem)
            with_custom_advantages(group, hooks.advantage, alpha=0.1, role=trained[0], step=1)
    if hooks.loss:
        with _refusing_failure(hooks.loss):
            _try_loss(hooks.loss, has_reference=all(config.algorithm_of(role).kl_coef for role in trained))
    return replace(hooks, advantage=replace(hooks.advantage, function=None), loss=replace(hooks.loss, function=None))


def _try_loss(hook: Hook, has_reference: bool) -> None:
    """Call the user's loss on three made-up tokens, and raise an error if its result cannot be trained on."""
    arguments: dict[str, object] = dict.fromkeys(hook.arguments, torch.ones(3))
    arguments |= {"logprobs": torch.ones(3, requires_grad=True), "lengths": [1, 2]}
    if not has_reference:
        arguments["ref_logprobs"] = None
    losses = call_hook(hook, **arguments)
    if losses.shape != (3,) or not losses.requires_grad:
        raise ValueError("it must return one loss for each token, computed from logprobs")
