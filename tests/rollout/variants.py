"""Takes steps under several configs on one set of engines and policies, since starting those is slow."""

from dataclasses import replace
from types import SimpleNamespace

from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.rollout.colocate import Colocator
from tango_fast.rollout.manager import RolloutManager
from tango_fast.rollout.step import Trainer
from tango_fast.scorers.verifier import VerifierScorer


def run_variant(built, gradients, config, plan, numbers, problems=None):
    """Take these steps with a new trainer on the parts of `built`, and return each role's last step.

    `gradients` has each role's list from `record_gradients`. If `problems` is given, it is every step's batch.
    """
    world = built.rollouts.colocator.world
    workers = built.rollouts.workers
    samplers = {role: replace(sampler, settings=config.roles[role]) for role, sampler in workers.samplers.items()}
    workers = replace(workers, samplers=samplers, batch_at=(lambda *_: problems) if problems else workers.batch_at)
    colocator = Colocator(plan, world, workers.engines, built.trace)
    for role, policy in built.policies.items():
        colocator.add_policy(role, policy)
    rollouts = RolloutManager(config, colocator, workers, built.trace)
    trainer = Trainer(config, built.policies, rollouts, VerifierScorer(config, ClassAverages()), built.trace)

    steps = {}
    for number in numbers:
        result = trainer.step(number)
        role = result.plan.role
        events = world.gather(built.trace.take().events)
        steps[role] = SimpleNamespace(**vars(result), grads=gradients[role][-1], events=events)
    for role in list(colocator.awake):  # The next colocator expects the engines to be asleep.
        colocator.sleep(role)
    return steps


def tokens(step):
    """Return the tokens of all of a step's solutions and verifications."""
    attempts = [attempt for episode in step.episodes for attempt in episode.attempts]
    return [sample.completion.tokens.tolist() for a in attempts for sample in (a.solution, *a.verifications)]
