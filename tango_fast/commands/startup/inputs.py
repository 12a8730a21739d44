"""Reads the problems and benchmarks, and tries the user's functions on them, before any model is loaded."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

from tango_fast.commands.startup.job import Job
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config
from tango_fast.data import letters
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import load_problems, source_mixture
from tango_fast.data.rows import MAX_BAD_SHARE
from tango_fast.data.store import Problems
from tango_fast.errors import InputError, log, warn
from tango_fast.evaluation.cases import Case, load_cases
from tango_fast.evaluation.figures import list_metric_names
from tango_fast.grading.answers import accepts_itself
from tango_fast.grading.graders import Graders, StepLabellers
from tango_fast.planning.advice import describe_unused_sharing
from tango_fast.records import Problem
from tango_fast.runtime.files import once_per_node
from tango_fast.text.parsing import join_steps
from tango_fast.text.template import load_data_slots
from tango_fast.trainer.trials import load_training_hooks, try_training_hooks

_MAX_TOKEN_BYTES = 256


def read_training_inputs(config: Config) -> tuple[Problems, Hooks, list[Case]]:
    """Read the problems and benchmarks for RL, and try each of the user's functions on a few of them."""
    hooks = load_training_hooks(config.hooks)
    with closing(Graders(config, hooks)) as graders, closing(StepLabellers(config)) as labellers:
        hooks = replace(graders.hooks, step_labels=labellers.hook)
        skips_verifying = config.algorithm.verify_share < 1 or config.algorithm.verify_by_alpha
        has_token_rewards = config.scorer.is_reward_model and not config.scorer.judges_steps
        if hooks.reward.takes("steps") and (skips_verifying or has_token_rewards):
            raise InputError(
                "grading.reward takes `steps`, but step rewards cannot be combined with an ORM, PRIME, "
                "algorithm.verify_share or verify_by_alpha: remove that argument or that setting"
            )
        columns = RequiredColumns.for_hooks(hooks.reward, hooks.step_labels, hooks.advantage)
        columns = columns.with_slots(load_data_slots(config, config.roles), hooks.verdict, hooks.verifier_reward)
        trains_on_rows = any(hook.needs_row for hook in hooks if hook is not hooks.step_labels)
        problems = once_per_node("problems", partial(load_problems, config, columns, trains_on_rows))
        hooks = try_training_hooks(config, hooks, *next(trial_solutions(config, problems)))
        graders.try_hooks(trial_solutions(config, problems), config.learns_from_labels)
        labellers.try_hook(trial_solutions(config, problems))
        cases = load_cases(config, RequiredColumns.for_hooks(hooks.reward), verdict=hooks.verdict)
        try_reward_on_benchmarks(config, graders, cases)
    best = config.checkpoint.best
    metrics = list_metric_names(config, cases)
    if best and best not in metrics:
        raise InputError(f"checkpoint.best = {best!r} is not scored: set eval.benchmarks, and use one of {metrics}")
    unreadable = 0 if hooks.reward else sum(not accepts_itself(problem.answer) for problem in problems)
    if unreadable:
        warn("the grader cannot read %d of %d reference answers, so nothing scores on them", unreadable, len(problems))
    if config.scorer.copies_generator:
        log.info("PRIME's reward model starts from generator.model, so verifier.model is not used")
    if hooks.step_labels and not config.scorer.judges_steps:
        warn("eval.step_labels measures a generative verifier or a PRM, and this run has none")
    if describe_unused_sharing(config):
        warn("%s", describe_unused_sharing(config))
    return problems, hooks, cases


def try_reward_on_benchmarks(config: Config, graders: Graders, cases: Sequence[Case]) -> None:
    """Refuse a reward that cannot grade one of the benchmarks, as when it reads a column that the benchmark lacks."""
    graded = (case for case in cases if case.solution is None and not case.check)
    for name, benchmark_cases in groupby(graded, lambda case: case.benchmark):
        solutions = trial_solutions(config, (case.problem for case in benchmark_cases))
        graders.try_reward(solutions, f"make it work on the benchmark {name}, or leave that out", needs_labels=True)


def trial_solutions(config: Config, problems: Iterable[Problem]) -> Iterator[tuple[Problem, str]]:
    """Return up to three problems, each with a solution, on which to try a user's function.

    No model has written a solution yet. The built-in task has demonstrations, and other problems get placeholder steps
    followed by their reference answer.
    """
    task = letters.TASKS.get(str(config.data.train))
    if task:
        return ((lesson.problem, lesson.solution) for lesson in task.demonstrations("sft", 3))
    steps = join_steps(["First this.", "Then that."], "tags")
    return ((problem, f"{steps}\n<answer>\\boxed{{{problem.answer}}}</answer>") for problem in islice(problems, 3))


def drop_long_problems(job: Job, limit: int, count_tokens: Callable[[Problem], int], setting: str) -> Job:
    """Return the job without the problems that have more than `limit` tokens, which is the value of `setting`."""
    problems = job.problems
    shows_answer = any(prompter.data_slots.gold_answer for prompter in job.models.prompters.values())
    # A token is at least one byte, so most problems fit without being tokenized. The margin allows for step tags, which
    # may double a text, and for a few more tokens where the text meets the template.
    safe_bytes = (limit - count_tokens(Problem("", "", cells=dict.fromkeys(problems[0].cells, ""))) - 16) / 2

    def fits(problem: Problem) -> bool:
        texts = problem.question, problem.solution, problem.verification, *problem.cells.values()
        size = len("".join(texts).encode()) + (len(problem.answer.encode()) if shows_answer else 0)
        return size <= safe_bytes or (size < _MAX_TOKEN_BYTES * limit and count_tokens(problem) <= limit)

    kept = problems.select(row for row, problem in enumerate(problems) if fits(problem))
    if not kept:
        raise InputError(f"{setting} = {limit} is too few for every problem: raise it")
    if len(kept) < len(problems):
        sizes = Counter(problem.source for problem in problems)
        for source, dropped in (sizes - Counter(problem.source for problem in kept)).items():
            report = warn if dropped > MAX_BAD_SHARE * sizes[source] else log.info
            message = "%s: %d of %d problems exceed %s = %d and are left out; raise it to keep them"
            report(message, source, dropped, sizes[source], setting, limit)
    return replace(job, problems=kept, mixture=source_mixture(job.config.data, kept))
