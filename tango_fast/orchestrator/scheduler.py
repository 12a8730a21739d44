"""One step of the method, for both roles, every scorer and all three modes.

    serial    | solve | verify | update |
    overlap   | solve    |
                  | verify    |            as each solution finishes
                        | update  |        as each group finishes
    async     | solve n+1    |
                  | verify n+1    |
              | update n     |

The modes differ only in how far ahead engines sample, and in whether the update starts early. That, and who holds
the device, lies one level down, in rollout_manager.py and colocate.py.
"""

from dataclasses import dataclass

from tango_fast.algorithm.schedule import derive_seed, lr_at, plan_step, staleness_of
from tango_fast.algorithm.scorers import Scorer
from tango_fast.config import Config
from tango_fast.orchestrator.colocate import Colocator
from tango_fast.orchestrator.rollout_manager import RolloutManager
from tango_fast.records import Arrivals, StepResult
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.losses import Functions
from tango_fast.trainer.update import Update


@dataclass(frozen=True)
class Scheduler:
    config: Config
    colocator: Colocator
    rollouts: RolloutManager
    scorer: Scorer
    trace: Trace
    functions: Functions | None = None  # the user's own advantage and loss

    def step(self, number: int) -> StepResult:
        """Raises `Interrupted` if a rank is asked to stop. No weight has then changed."""
        plan, seed = plan_step(self.config, number), derive_seed(self.config.run.seed, "keep", number)
        policies = self.colocator.policies
        for role, policy in policies.items():
            policy.lr = lr_at(self.config, role, number)
        update = Update(policies[plan.role], self.config.algorithm, plan.alpha, self.trace, seed, self.functions)
        arrivals = []

        for arrived in self.rollouts.collect(
            plan, update, self.scorer.computes_as or plan.role
        ):  # solve, grade, verify
            arrivals.append(arrived)
            groups = self.scorer.score(plan, arrived)  # rewards
            update.add(groups)  # advantages
        with self.trace.span("update of the scorer"):
            update.add(self.scorer.finish(plan))  # any rewards that needed the whole batch
        self.colocator.make_resident(plan.role)
        stats = update.finish()  # the loss and the optimizer

        self.colocator.release_update()
        sampled = Arrivals.pooled(arrivals)
        episodes = sorted(sampled.episodes, key=lambda episode: episode.index)
        staleness, passes = staleness_of(self.config, number, episodes), self.rollouts.passes()
        for_the_logs = sampled.dropped, self.scorer.figures, update.groups, update.credit
        return StepResult(plan, episodes, stats, staleness, passes, *for_the_logs)
