"""Evaluation during `train`: scores the models between steps, on the run's own engines, and keeps the best."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from tango_fast.checkpoint.folder import BEST, evaluation_folder
from tango_fast.commands.startup.job import Job
from tango_fast.commands.startup.training_run import TrainingRun
from tango_fast.errors import log
from tango_fast.evaluation.client import InferenceClient
from tango_fast.evaluation.figures import build_summary, save_evaluation
from tango_fast.evaluation.scoring import score_cases
from tango_fast.records import ParsedSolution, Problem, Rating
from tango_fast.reporting.diagnostics import gather_phase_times
from tango_fast.rollout.step import Trainer
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import read_json, write_json
from tango_fast.runtime.status import activity
from tango_fast.scorers.reward_model import RewardModel


@dataclass(frozen=True)
class PeriodicEval:
    """Runs the benchmarks when they are due. Its methods are collectives."""

    world: World
    job: Job
    trainer: Trainer
    run: TrainingRun

    def evaluate_if_due(self, step: int, at_start: bool = False) -> None:
        """Score the models at the start, every `eval.every` steps and at the end, unless the folder has those scores.

        A run that is to keep its best models, and has none, is also scored as it starts or resumes.
        """
        config = self.job.config
        is_due = (
            step in (config.run.branch_step, config.run.steps) or step % (config.eval.every or config.run.steps) == 0
        )
        lacks_best = at_start and bool(config.checkpoint.best) and not self._best_file.exists()
        is_scored = evaluation_folder(self.run.folder, step).exists()
        if self.job.cases and self.world.gather(lacks_best or (is_due and not is_scored))[0]:
            self._evaluate(step)
            gather_phase_times(self.world, self.trainer.trace, self.run.folder)  # They are no part of the next step's.

    @property
    def _best_file(self) -> Path:
        return self.run.folder / BEST / "best.json"

    @activity("evaluating")
    def _evaluate(self, step: int) -> None:
        """Score the weights after this step on the benchmarks, log the result, and keep them if they are the best."""
        config = self.job.config
        world = self.world
        rollouts = self.trainer.rollouts
        scorer = self.trainer.scorer
        rate = partial(self._rate, scorer) if isinstance(scorer, RewardModel) else None
        sample = partial(rollouts.generate, step)
        client = InferenceClient(config, self.job.models.prompters, rollouts.workers.graders, sample, rate)
        leaders = range(0, world.size, self.job.plan.tensor_parallel)  # Only these ranks can send requests.
        cases = self.job.cases[leaders.index(world.rank) :: len(leaders)] if world.rank in leaders else []
        rows = list(chain(*world.gather(score_cases(client, cases))))
        summary = build_summary(config, rows, step)
        if config.checkpoint.best in summary.flat:
            self._keep_if_best(step, summary.flat[config.checkpoint.best])
        if world.rank == 0:
            summary.warn_about_scores()
        if world.rank == 0 and summary.flat:
            log.info("step %d: %s", step, ", ".join(f"{name} {value:.3f}" for name, value in summary.flat.items()))
        self.run.log.track(step, {f"eval/{name}": value for name, value in summary.flat.items()})
        self.run.stop_if(
            self.run.write(partial(save_evaluation, evaluation_folder(self.run.folder, step), summary, rows))
        )

    def _keep_if_best(self, step: int, value: float) -> None:
        best = read_json(self._best_file)
        if self.world.gather(not best or value > best["value"])[0]:
            about = {"step": step, "figure": self.job.config.checkpoint.best, "value": value}
            self.run.stop_if(self.run.export(self._best_file.parent))
            self.run.stop_if(self.run.write(partial(write_json, self._best_file, about)))

    def _rate(self, scorer: RewardModel, pairs: Sequence[tuple[Problem, ParsedSolution]]) -> list[Rating]:
        """Score this rank's solutions. The reward model is sharded, so all ranks score all ranks' together."""
        by_rank = self.world.gather(pairs)
        self.trainer.rollouts.drain()
        colocator = self.trainer.rollouts.colocator
        colocator.reserve_for_update(busy=())
        with colocator.training_on_device("verifier"):
            ratings = scorer.rate(list(chain(*by_rank)))
        first = sum(map(len, by_rank[: self.world.rank]))
        return ratings[first : first + len(pairs)]
