"""`tango-fast audit` judges a verifier without labels, by what the steps that it judged lead to.

A step's worth is the share of continuations from it that reach the right answer, as in Math-Shepherd.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import fmean

import numpy as np

from tango_fast.checkpoint.folder import check_empty, new_folder
from tango_fast.commands.startup.inputs import trial_solutions
from tango_fast.commands.startup.service import prepare_inference
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import ROLES, Config
from tango_fast.data.load import RequiredColumns, load_problems
from tango_fast.errors import InputError, RunError, log
from tango_fast.evaluation.cases import Case, load_cases, spaced_indices
from tango_fast.evaluation.client import InferenceClient, sampling_request
from tango_fast.evaluation.figures import SUMMARY_FILE
from tango_fast.evaluation.step_truth import Estimate, StepConfusion, step_estimates
from tango_fast.grading.graders import StepLabellers, inspect_grading_hooks
from tango_fast.records import Completion, Solution, StepLabels, Tokens, mostly_failed
from tango_fast.runtime.files import atomic_folder, json_lines, write_json, write_text

_COMPARISONS = {
    "verifier_against_estimate": "The verifier, against the estimate",
    "estimate_against_labels": "The estimate, against eval.step_labels",
    "verifier_against_labels": "The verifier, against eval.step_labels",
}


@dataclass(frozen=True)
class Audited:
    question: str
    answer: str
    solution: str
    correct: bool
    worth: tuple[float | None, ...]  # of the start, and of each step; None where no continuation could be graded
    estimate: StepLabels
    judgements: tuple[bool, ...] | None
    step_labels: StepLabels | None = None  # by eval.step_labels


@dataclass(frozen=True)
class AuditSummary:
    solutions: int
    correct: int
    unreadable: int
    steps: Mapping[str, int]  # by the estimate
    step_label_errors: int
    figures: Mapping[str, Mapping[str, Estimate]]  # by comparison
    continuations: int


def estimated_labels(worth: Sequence[float | None], correct: bool) -> StepLabels:
    """Steps are right as far as the right answer was still reached from them, and the next is the first wrong one.

    Nothing is known of those after it, nor of any step where the answer was never reached at all.
    """
    steps = len(worth) - 1
    if correct:
        return (True,) * steps
    reached = [place for place, share in enumerate(worth) if share]
    if not reached:
        return (None,) * steps
    right = reached[-1]
    wrong = [False] if right < steps and worth[right + 1] is not None else []
    return (*[True] * right, *wrong, *[None] * (steps - right - len(wrong)))


def audit(
    client: InferenceClient, labellers: StepLabellers, cases: Sequence[Case], continuations: int
) -> list[Audited]:
    """Of one sampled solution to each problem. One whose grade is unknown is left out."""
    prompter = client.prompters["generator"]
    nothing = np.empty(0, np.int32)
    # A draw that no continuation has, or the start's first would be the solution itself.
    sampled = _continued(client, [(case, nothing) for case in cases], [continuations])
    solutions = [
        prompter.read_solution(each, client.graders.parse(prompter.read(each)).result()) for (each,) in sampled
    ]
    grades = [_worth(client, case, row) for case, row in zip(cases, sampled, strict=True)]
    pairs = list(zip(cases, solutions, strict=True))
    reviews = client.verify([(case.problem.question, solution.parsed) for case, solution in pairs], votes=1)
    failures = {Hooks.reward.key: grades.count(None), Hooks.verdict.key: sum(review.failed for review in reviews)}
    for key, failed in failures.items():
        if mostly_failed(failed, len(cases)):
            raise RunError(f"{key} failed or timed out on {failed} of {len(cases)} solutions: fix what the log shows")
    starts = [(case, prefix) for case, solution in pairs for prefix in _prefixes(solution)]
    continued = _continued(client, starts, range(continuations))
    worths = (_worth(client, case, row) for (case, _), row in zip(starts, continued, strict=True))

    audited = []
    to_label = [(case.problem, solution.parsed) for case, solution in pairs]
    all_labels = labellers.label(to_label) if labellers.hook else [None] * len(pairs)
    for (case, solution), grade, review, labels in zip(pairs, grades, reviews, all_labels, strict=True):
        worth = tuple(next(worths) for _ in _prefixes(solution))
        if grade is not None:
            about = case.problem.question, case.problem.answer, solution.text, bool(grade)
            audited.append(Audited(*about, worth, estimated_labels(worth, bool(grade)), review.judgements, labels))
    return audited


def _prefixes(solution: Solution) -> list[Tokens]:
    return [solution.completion.tokens[: end + 1] for end in (-1, *solution.step_ends)]


def _continued(
    client: InferenceClient, starts: Sequence[tuple[Case, Tokens]], draws: Sequence[int]
) -> list[list[Completion]]:
    """Whole solutions that begin with these tokens, within the usual length. Their log-probs are not kept."""
    config = client.config
    prompter = client.prompters["generator"]
    requests = {}
    for n, (case, prefix) in enumerate(starts):
        prompt = np.concatenate([prompter.build_solve_prompt(case.problem.question), prefix])
        room = config.generator.max_response_tokens - len(prefix)
        if room:
            for draw in draws:
                asked = sampling_request(config, "generator", prompt, draw)
                if asked:
                    requests[n, draw] = replace(asked, max_tokens=min(room, asked.max_tokens))
    endings = dict(zip(requests, client.ask("generator", list(requests.values())), strict=True))

    def whole(n: int, prefix: Tokens, draw: int) -> Completion:
        tokens = np.concatenate([prefix, endings[n, draw].tokens]) if (n, draw) in endings else prefix
        return Completion(tokens, np.empty(0, np.float32))

    return [[whole(n, prefix, draw) for draw in draws] for n, (_, prefix) in enumerate(starts)]


def _worth(client: InferenceClient, case: Case, solutions: Sequence[Completion]) -> float | None:
    read = client.prompters["generator"].read
    futures = [client.graders.grade(case.problem, read(each), case.check) for each in solutions]
    known = [future.result().correct for future in futures if future.result().known]
    return fmean(known) if known else None


def print_audit(config: Config, problems: int, continuations: int, out: Path | None, as_json: bool) -> None:
    if min(problems, continuations) < 1:
        raise InputError(f"--problems {problems} and --continuations {continuations}: use 1 or more of each")
    if not config.scorer.judges_steps:
        raise InputError("audit needs a generative verifier or a PRM, to judge steps: these models have none")
    check_empty(out)
    hooks = inspect_grading_hooks(config)
    with closing(StepLabellers(config)) as labellers:
        cases = _cases(config, problems, RequiredColumns.for_hooks(hooks.reward, labellers.hook))
        labellers.try_hook(trial_solutions(config, (case.problem for case in cases)))
        with prepare_inference(config, ROLES, hooks).started() as (client, _):
            audited = audit(client, labellers, cases, continuations)
    summary = _summary(audited, bool(config.eval.step_labels), continuations)
    out = out or new_folder("audit")
    with atomic_folder(out.resolve(), replaces=False) as partial:
        write_text(partial / "solutions.jsonl", json_lines(map(asdict, audited)))
        write_json(partial / SUMMARY_FILE, asdict(summary))
    print(json.dumps(asdict(summary)) if as_json else "\n".join(_lines(summary)))
    log.info("every step's worth is in %s", out)


def _cases(config: Config, count: int, needs: RequiredColumns) -> list[Case]:
    """Spread evenly over the benchmarks' problems, or else over the training problems."""
    cases = load_cases(config.with_overrides({"eval.limit": 0}), needs, config.data.where)
    solvable = (case for case in cases if case.solution is None)
    benchmarks = sorted((list(each) for _, each in groupby(solvable, lambda case: case.benchmark)), key=len)
    held_out: list[Case] = []
    for place, own in enumerate(benchmarks):  # what a small one cannot give goes to the larger
        share = math.ceil((count - len(held_out)) / (len(benchmarks) - place))
        held_out += [own[n] for n in spaced_indices(len(own), share)]
    if held_out:
        return held_out
    if not config.data.train:
        raise InputError("audit has no problems: name a benchmark or a file of problems after the models")
    log.info("no benchmark is named, so the problems are from data.train")
    problems = load_problems(config, needs)
    return [Case("train", n, problems[n]) for n in spaced_indices(len(problems), count)]


def _summary(audited: Sequence[Audited], has_labels: bool, continuations: int) -> AuditSummary:
    tallies = {"verifier_against_estimate": [StepConfusion.of(each.estimate, each.judgements) for each in audited]}
    if has_labels:
        tallies["estimate_against_labels"] = [
            StepConfusion.of(each.step_labels, each.estimate) for each in audited if each.step_labels
        ]
        tallies["verifier_against_labels"] = [
            StepConfusion.of(each.step_labels, each.judgements) for each in audited if each.step_labels
        ]
    estimates = Counter(label for each in audited for label in each.estimate)
    return AuditSummary(
        solutions=len(audited),
        correct=sum(each.correct for each in audited),
        unreadable=sum(each.judgements is None for each in audited),
        steps={"right": estimates[True], "wrong": estimates[False], "unknown": estimates[None]},
        step_label_errors=sum(has_labels and each.step_labels is None for each in audited),
        figures={name: step_estimates(each) for name, each in tallies.items()},
        continuations=continuations,
    )


def _lines(summary: AuditSummary) -> Iterator[str]:
    unreadable = f"{summary.unreadable} have no readable judgements"
    yield f"{summary.solutions} solutions, of which {summary.correct} are right, and {unreadable}."
    yield "By their continuations, {right} steps are right, {wrong} wrong and {unknown} unknown.".format_map(
        summary.steps
    )
    if not summary.steps["wrong"]:
        yield "No step is known to be wrong: use problems that the generator solves only sometimes."
    for name, figures in summary.figures.items():
        yield f"\n{_COMPARISONS[name]}, with 95% intervals"
        for kind, (value, low, high) in figures.items():
            yield f"  {kind:24}{value:.2f}  ({low:.2f} to {high:.2f})"
