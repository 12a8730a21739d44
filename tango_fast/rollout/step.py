"""One training step of the method, for both roles, every scorer and every `schedule.mode`.

    serial    | solve | verify | update |
    overlap   | solve    |
                  | verify    |            as each solution finishes
                        | update  |        as each group finishes
    async     | solve n+1    |
                  | verify n+1    |
              | update n     |

The modes differ only in how far ahead the engines sample, and in which ranks are free for backward passes meanwhile.
In overlap mode, two phases run together only if `memory.sharing` lets them share a GPU (see `PHASES` in plan.py), or if
`schedule.split` gives the generator's engines one half of the ranks and the verifier's engines the other half.
decide.py works that out, manager.py carries it out, and colocate.py says who holds each GPU.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tango_fast.algorithm.schedule import derive_seed, kl_coef_at, lr_at, plan_step, staleness_of
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config, Role
from tango_fast.records import FinishedEpisodes, StepPlan, StepResult
from tango_fast.rollout.failures import count_calls, require_working_hooks
from tango_fast.rollout.manager import RolloutManager
from tango_fast.runtime.trace import Trace
from tango_fast.scorers.base import Scorer
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update


@dataclass(frozen=True)
class Trainer:
    """One rank's view of RL training. Every rank calls `step` with the same numbers."""

    config: Config
    policies: Mapping[Role, Policy]
    rollouts: RolloutManager
    scorer: Scorer
    trace: Trace
    hooks: Hooks = field(default_factory=Hooks)

    def step(self, number: int) -> StepResult:
        """Sample a batch, reward it, and update the generator or the verifier, whichever this step trains.

        If a rank is asked to stop during the sampling, this raises `Interrupted`, and no weight has changed.
        """
        rollouts = self.rollouts
        plan = plan_step(self.config, number, self.hooks.reward.takes("steps"), rollouts.update_offset)
        update = self._begin_update(plan)
        parts = []

        for decision in rollouts.stream(plan):  # The engines solve and verify, and the graders grade.
            parts.append(decision.finished)
            update.add(self.scorer.score(plan, decision.finished))  # This gives rewards, and then advantages.
            if update.has_work_for(decision.free_ranks):
                rollouts.make_room_for_update(decision)
                update.backward_on(decision.free_ranks)  # Any engine that is still busy decodes meanwhile.
            else:
                rollouts.wait(decision)

        batch = FinishedEpisodes.merge(parts)
        require_working_hooks(self.config, number, count_calls([*batch.episodes, *batch.dropped]))
        with self.trace.span("score the batch", phase="update"):  # A reward model runs, and learns, only here.
            scores = self.scorer.score_batch(plan, sorted(batch.episodes, key=lambda episode: episode.index))
            update.add(scores.groups)
        with rollouts.colocator.training_on_device(plan.role):
            stats = update.finish()  # This runs the remaining backward passes, and the optimizer step.

        staleness = staleness_of(self.config, number, scores.episodes)
        work = rollouts.collect_engine_work()
        return StepResult(
            plan, scores.episodes, stats, staleness, work, batch.dropped, scores.metrics, update.groups, update.params
        )

    def _begin_update(self, plan: StepPlan) -> Update:
        """Set this step's learning rates, and return an update that has no groups yet."""
        for role, policy in self.policies.items():
            policy.lr = lr_at(self.config, role, plan.step, self.rollouts.update_offset)
        algorithm = replace(self.config.algorithm_of(plan.role), kl_coef=kl_coef_at(self.config, plan.role, plan.step))
        seed = derive_seed(self.config.run.seed, "keep", plan.step)
        return Update(
            self.policies[plan.role], algorithm, plan.alpha, self.trace, seed, self.hooks, plan.role, plan.step
        )
