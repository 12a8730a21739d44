"""Reads and tries what the user gave, before any model loads: functions, problems and benchmarks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

from tango_fast.config.schema import Command, Config
from tango_fast.data import letters
from tango_fast.data.load import RequiredColumns, load_examples, load_problems, load_solutions
from tango_fast.data.rows import FEW
from tango_fast.data.store import Problems
from tango_fast.errors import InputError, log, warn
from tango_fast.evaluation.cases import Case, load_cases
from tango_fast.evaluation.figures import figure_names
from tango_fast.grading.answers import accepts_itself
from tango_fast.grading.graders import Graders, StepLabellers
from tango_fast.grading.worker import needs_reference_answer, needs_row, takes_steps
from tango_fast.planning.advice import idle_sharing
from tango_fast.records import Problem
from tango_fast.runtime.files import once_per_node
from tango_fast.runtime.functions import FunctionSource
from tango_fast.text.parsing import as_solution
from tango_fast.trainer.losses import check_functions

_LONGEST_TOKEN = 256  # bytes


class Inputs(NamedTuple):
    problems: Problems
    functions: Mapping[str, FunctionSource] = {}
    cases: Sequence[Case] = ()


def read_inputs(config: Config, command: Command) -> Inputs:
    with closing(Graders(config if command != "sft" else config.with_overrides({"grading.reward": ""}))) as graders:
        if command == "sft":
            return Inputs(once_per_node("examples", partial(load_examples, config, graders.cut_given)))
        return _for_a_teacher(config, graders) if command == "distill" else _for_rl(config, graders)


def _for_a_teacher(config: Config, graders: Graders) -> Inputs:
    reward = graders.source
    needs = RequiredColumns.of(reward)
    if config.distill.role == "generator":
        problems = load_problems(config, replace(needs, gold="optional") if needs.gold == "required" else needs)
    elif config.scorer.generative:
        problems = load_solutions(config, needs, graders.cut_given)
    else:
        raise InputError("distill.role = 'verifier' writes verifications: leave verifier.kind at generative")
    if (
        config.distill.keep == "right"
        and needs_reference_answer(reward)
        and not any(problem.answer for problem in problems)
    ):
        raise InputError("distill.keep = 'right', but no problem has a gold answer: set data.answer, or keep others")
    return Inputs(problems, graders.sources)


def _for_rl(config: Config, graders: Graders) -> Inputs:
    functions = check_functions(config)
    reward = graders.source
    skips = config.algorithm.verify_share < 1 or config.algorithm.verify_by_alpha
    if takes_steps(reward) and (skips or (config.scorer.rates and not config.scorer.judges_steps)):
        raise InputError(
            "grading.reward names steps, but step rewards do not go with an ORM, PRIME, algorithm.verify_share or "
            "verify_by_alpha: remove one of the two"
        )
    with closing(StepLabellers(config)) as labellers:
        needs = RequiredColumns.of(reward, labellers.source)
        problems = once_per_node("problems", partial(load_problems, config, needs, fingerprint_rows=needs_row(reward)))
        graders.try_on(trial_solutions(config, problems), config.learns_from_labels)
        labellers.try_on(trial_solutions(config, problems))
    cases = load_cases(config, RequiredColumns.of(reward))
    try_reward_on_benchmarks(config, graders, cases)
    names = figure_names(config, cases)
    if config.checkpoint.best not in ("", *names):
        raise InputError(
            f"checkpoint.best = {config.checkpoint.best!r} is not scored: set eval.benchmarks, and use one of {names}"
        )
    unmatched = 0 if config.grading.reward else sum(not accepts_itself(problem.answer) for problem in problems)
    if unmatched:
        warn("the grader cannot read %d of %d golds, so nothing scores on them", unmatched, len(problems))
    if config.scorer.mirrors_generator:
        log.info("PRIME's reward model starts from generator.model, so verifier.model is not used")
    if config.eval.step_labels and not config.scorer.judges_steps:
        warn("eval.step_labels measures a generative verifier or a PRM, and this run has none")
    if idle_sharing(config):
        warn("%s", idle_sharing(config))
    return Inputs(problems, functions | graders.sources | {"eval.step_labels": labellers.source}, cases)


def try_reward_on_benchmarks(config: Config, graders: Graders, cases: Sequence[Case]) -> None:
    """Refuse a reward that cannot grade one of the benchmarks, as when it reads a column that the benchmark lacks."""
    graded = (case for case in cases if case.solution is None and not case.check)
    for name, own in groupby(graded, lambda case: case.benchmark):
        solutions = trial_solutions(config, (case.problem for case in own))
        graders.try_reward(solutions, f"make it work on the benchmark {name}, or leave that out", needs_labels=True)


def trial_solutions(config: Config, problems: Iterable[Problem]) -> Iterator[tuple[Problem, str]]:
    """To try a user's function on. Only the built-in task has real ones before a model has written any."""
    task = letters.TASKS.get(str(config.data.train))
    if task:
        return ((lesson.problem, lesson.solution) for lesson in task.lessons("sft", 3))
    steps = as_solution(["First this.", "Then that."], "tags")
    return ((problem, f"{steps}\n<answer>\\boxed{{{problem.answer}}}</answer>") for problem in islice(problems, 3))


def drop_long_problems(problems: Problems, limit: int, tokens: Callable[[Problem], int], setting: str) -> Problems:
    """A token is at least a byte, so most need no tokenizing. Step tags may double a text, and seams add a little."""
    safe_bytes = (limit - tokens(Problem("", "")) - 16) / 2

    def fits(problem: Problem) -> bool:
        size = len((problem.question + problem.solution + problem.verification).encode())
        return size <= safe_bytes or (size < _LONGEST_TOKEN * limit and tokens(problem) <= limit)

    kept = problems.select(row for row, problem in enumerate(problems) if fits(problem))
    if not kept:
        raise InputError(f"{setting} = {limit} is too few for every problem: raise it")
    if len(kept) < len(problems):
        sizes = Counter(problem.source for problem in problems)
        for source, lost in (sizes - Counter(problem.source for problem in kept)).items():
            say = warn if lost > FEW * sizes[source] else log.info
            message = "%s: %d of %d problems exceed %s = %d and are left out; raise it to keep them"
            say(message, source, lost, sizes[source], setting, limit)
    return kept
