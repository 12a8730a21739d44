"""One step of the method, for both roles, every scorer and every mode.

    serial    | solve | verify | update |
    overlap   | solve    |
                  | verify    |            as each solution finishes
                        | update  |        as each group finishes
    split     | solve    | update     |       on half the ranks
                  | verify        |           on the other half
    async     | solve n+1    |
                  | verify n+1    |
              | update n     |

The modes differ only in how far ahead engines sample, and in whether the update starts early. That, and who holds
the device, lies one level down, in decide.py and colocate.py.
"""

from dataclasses import dataclass, replace

from tango_fast.algorithm.schedule import derive_seed, kl_coef_at, lr_at, plan_step, staleness_of
from tango_fast.config.schema import Config
from tango_fast.records import FinishedEpisodes, StepResult
from tango_fast.rollout.colocate import Colocator
from tango_fast.rollout.failures import count_calls, require_working_functions
from tango_fast.rollout.manager import RolloutManager
from tango_fast.runtime.trace import Trace
from tango_fast.scorers.base import Scorer
from tango_fast.trainer.losses import Functions
from tango_fast.trainer.update import Update


@dataclass(frozen=True)
class Trainer:
    config: Config
    colocator: Colocator
    rollouts: RolloutManager
    scorer: Scorer
    trace: Trace
    functions: Functions | None = None  # the user's own advantage and loss
    own_step_rewards: bool = False  # whether the user's reward may give some

    def step(self, number: int) -> StepResult:
        """Raises `Interrupted` if a rank is asked to stop. No weight has then changed."""
        config = self.config
        plan = plan_step(config, number, self.own_step_rewards, self.rollouts.update_offset)
        for role, policy in self.colocator.policies.items():
            policy.lr = lr_at(config, role, number, self.rollouts.update_offset)
        policy = self.colocator.policies[plan.role]
        seed = derive_seed(config.run.seed, "keep", number)
        algorithm = replace(config.algorithm, kl_coef=kl_coef_at(config, number))
        update = Update(policy, algorithm, plan.alpha, self.trace, seed, self.functions)

        def learn_from(arrived: FinishedEpisodes) -> None:
            update.add(self.scorer.score(plan, arrived))  # rewards, and advantages

        # Solve, grade and verify. The update runs forward and backward on whichever devices are free meanwhile.
        sampled = self.rollouts.sample(number, learn_from, update, self.scorer.computes_as or plan.role)
        require_working_functions(config, number, count_calls([*sampled.episodes, *sampled.dropped]))
        with self.trace.span("update of the scorer"):
            update.add(self.scorer.finish(plan))  # any rewards that needed the whole batch
        self.colocator.make_resident(plan.role)
        stats = update.finish()  # the remaining groups, and the optimizer
        self.colocator.release_update()

        episodes = self.scorer.judged or sorted(sampled.episodes, key=lambda episode: episode.index)
        return StepResult(
            plan,
            episodes,
            stats,
            staleness=staleness_of(config, number, episodes),
            work=self.rollouts.work(),
            dropped=sampled.dropped,
            scorer_figures=self.scorer.figures,
            groups=update.groups,
            credit=update.credit,
        )
