"""`tango-fast audit`: measures a verifier without step labels, by sampling continuations from the steps that it judged.

A step's worth is its Monte Carlo value, as in Math-Shepherd: the share of its continuations that reach the correct
answer. Step labels are estimated from the worths, and the verifier's judgements are compared with those labels.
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

from tango_fast.checkpoint.folder import check_out_is_empty, make_numbered_folder
from tango_fast.commands.startup.inputs import trial_solutions
from tango_fast.commands.startup.service import prepare_inference
from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.schema import ROLES, Config
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import load_problems
from tango_fast.errors import InputError, RunError, log
from tango_fast.evaluation.cases import Case, load_cases, spaced_indices
from tango_fast.evaluation.client import InferenceClient, build_request
from tango_fast.evaluation.figures import SUMMARY_FILE
from tango_fast.evaluation.step_truth import Estimate, StepConfusion, step_estimates
from tango_fast.grading.graders import StepLabellers, inspect_grading_hooks
from tango_fast.records import REFERENCE_ASSISTED, Completion, Solution, StepLabels, Tokens, mostly_failed
from tango_fast.runtime.files import atomic_folder, json_lines, write_json, write_text
from tango_fast.runtime.status import activity
from tango_fast.text.template import load_data_slots

_COMPARISON_TITLES = {
    "verifier_against_estimate": "The verifier, against the estimate",
    "estimate_against_labels": "The estimate, against eval.step_labels",
    "verifier_against_labels": "The verifier, against eval.step_labels",
}


@dataclass(frozen=True)
class AuditedSolution:
    """The audit of one sampled solution. The field names are keys in solutions.jsonl."""

    question: str
    answer: str
    solution: str
    correct: bool
    # This has the worth of the empty solution, and then that of each step. None means that no continuation was graded.
    worth: tuple[float | None, ...]
    estimate: StepLabels  # These labels are estimated from `worth`.
    judgements: tuple[bool, ...] | None
    step_labels: StepLabels | None = None  # These come from the user's `eval.step_labels` function.
    reference_assisted: bool = False


@dataclass(frozen=True)
class AuditSummary:
    """The contents of an audit's summary.json."""

    solutions: int
    correct: int
    unreadable: int
    steps: Mapping[str, int]  # These count the steps by their estimated label.
    step_label_errors: int
    figures: Mapping[str, Mapping[str, Estimate]]  # These are the metrics of each comparison in `_COMPARISON_TITLES`.
    continuations: int
    reference_assisted: bool


def estimate_step_labels(worth: Sequence[float | None], correct: bool) -> StepLabels:
    """Estimate a label for each step of a solution, from the worth of its start and of each step.

    Every step of a correct solution is right. In a wrong one, the steps are right up to the last from which the correct
    answer was still reached, and the next is wrong. Later steps are unknown (None), as are all steps if the correct
    answer was never reached.
    """
    steps = len(worth) - 1
    if correct:
        return (True,) * steps
    reached = [index for index, share in enumerate(worth) if share]
    if not reached:
        return (None,) * steps
    right = reached[-1]
    wrong = [False] if right < steps and worth[right + 1] is not None else []
    return (*[True] * right, *wrong, *[None] * (steps - right - len(wrong)))


def audit(client: InferenceClient, labellers: StepLabellers, cases: list[Case], draws: int) -> list[AuditedSolution]:
    """Sample and verify one solution to each problem, and estimate its step labels from `draws` continuations a step.

    A solution that could not be graded is left out.
    """
    prompter = client.prompters["generator"]
    # The solutions use a draw that no continuation uses. Otherwise a continuation from the start would repeat them.
    sampled = _complete_prefixes(client, [(case, np.empty(0, np.int32)) for case in cases], [draws])
    parsed = (client.graders.parse(prompter.read(completion)).result() for (completion,) in sampled)
    solutions = [prompter.read_solution(row[0], steps) for row, steps in zip(sampled, parsed, strict=True)]
    grades = [_share_correct(client, case, row) for case, row in zip(cases, sampled, strict=True)]
    pairs = list(zip(cases, solutions, strict=True))
    reviews = client.verify([(case.problem, solution.parsed) for case, solution in pairs], votes=1)
    failures = {Hooks.reward.key: grades.count(None), Hooks.verdict.key: sum(review.failed for review in reviews)}
    for key, failed in failures.items():
        if mostly_failed(failed, len(cases)):
            raise RunError(f"{key} failed or timed out on {failed} of {len(cases)} solutions: fix what the log shows")
    prefixes = [(case, prefix) for case, solution in pairs for prefix in _step_prefixes(solution)]
    continued = _complete_prefixes(client, prefixes, range(draws))
    worths = (_share_correct(client, case, row) for (case, _), row in zip(prefixes, continued, strict=True))

    audited = []
    to_label = [(case.problem, solution.parsed) for case, solution in pairs]
    all_labels = labellers.label(to_label) if labellers.hook else [None] * len(pairs)
    for (case, solution), grade, review, labels in zip(pairs, grades, reviews, all_labels, strict=True):
        worth = tuple(next(worths) for _ in _step_prefixes(solution))
        if grade is not None:
            texts = case.problem.question, case.problem.answer, solution.text
            estimate = estimate_step_labels(worth, bool(grade))
            audited.append(
                AuditedSolution(
                    *texts, bool(grade), worth, estimate, review.judgements, labels, review.reference_assisted
                )
            )
    return audited


def _step_prefixes(solution: Solution) -> list[Tokens]:
    """Return the empty prefix, and then the solution's tokens up to the end of each step."""
    return [solution.completion.tokens[: end + 1] for end in (-1, *solution.step_ends)]


def _complete_prefixes(
    client: InferenceClient, prefixes: Sequence[tuple[Case, Tokens]], draws: Sequence[int]
) -> list[list[Completion]]:
    """Sample a complete solution from each prefix for each draw, without keeping its log-probs.

    The prefix counts towards `generator.max_response_tokens`. One that leaves no room is returned as it is.
    """
    requests = {}
    for index, (case, prefix) in enumerate(prefixes):
        prompt = np.concatenate([client.prompters["generator"].build_solve_prompt(case.problem), prefix])
        room = client.config.generator.max_response_tokens - len(prefix)
        for draw in draws:
            request = build_request(client.config, "generator", prompt, draw)
            if request and room:
                requests[index, draw] = replace(request, max_tokens=min(room, request.max_tokens))
    endings = dict(zip(requests, client.ask("generator", list(requests.values())), strict=True))

    def join(index: int, prefix: Tokens, draw: int) -> Completion:
        tokens = np.concatenate([prefix, endings[index, draw].tokens]) if (index, draw) in endings else prefix
        return Completion(tokens, np.empty(0, np.float32))

    return [[join(index, prefix, draw) for draw in draws] for index, (_, prefix) in enumerate(prefixes)]


def _share_correct(client: InferenceClient, case: Case, solutions: Sequence[Completion]) -> float | None:
    """Return the share of correct solutions among those that could be graded, or None if none could."""
    texts = map(client.prompters["generator"].read, solutions)
    futures = [client.graders.grade(case.problem, text, case.check) for text in texts]
    outcomes = [future.result().correct for future in futures if future.result().known]
    return fmean(outcomes) if outcomes else None


def print_audit(config: Config, problems: int, continuations: int, out: Path | None, as_json: bool) -> None:
    """Audit the verifier on this many problems, save the results in `out` or a new folder, and print their summary."""
    if min(problems, continuations) < 1:
        raise InputError(f"--problems {problems} and --continuations {continuations}: use 1 or more of each")
    if not config.scorer.judges_steps:
        raise InputError("audit needs a generative verifier or a PRM, to judge steps: these models have none")
    check_out_is_empty(out)
    hooks = inspect_grading_hooks(config)
    with activity("auditing"), closing(StepLabellers(config)) as labellers:
        cases = _select_cases(config, problems, RequiredColumns.for_hooks(hooks.reward, labellers.hook), hooks.verdict)
        labellers.try_hook(trial_solutions(config, (case.problem for case in cases)))
        with prepare_inference(config, ROLES, hooks).started() as (client, _):
            audited = audit(client, labellers, cases, continuations)
    summary = _summarise(audited, bool(config.eval.step_labels), continuations)
    out = out or make_numbered_folder("audit")
    with atomic_folder(out.resolve(), replaces=False) as partial:
        write_text(partial / "solutions.jsonl", json_lines(map(asdict, audited)))
        write_json(partial / SUMMARY_FILE, asdict(summary))
    print(json.dumps(asdict(summary)) if as_json else "\n".join(_format_summary(summary)))
    log.info("the results for every step are in %s", out)


def _select_cases(config: Config, count: int, needs: RequiredColumns, verdict: Hook = Hooks.verdict) -> list[Case]:
    """Return up to `count` problems, shared evenly among the benchmarks, or from `data.train` if they have none."""
    every_case_verified = config.with_overrides({"eval.limit": 0, "eval.votes": 1})
    cases = load_cases(every_case_verified, needs, config.data.where, verdict)
    solvable = (case for case in cases if case.solution is None)
    # The smallest benchmark comes first, so that the larger ones can make up for the problems that it lacks.
    benchmarks = sorted((list(group) for _, group in groupby(solvable, lambda case: case.benchmark)), key=len)
    selected: list[Case] = []
    for index, benchmark in enumerate(benchmarks):
        share = math.ceil((count - len(selected)) / (len(benchmarks) - index))
        selected += [benchmark[n] for n in spaced_indices(len(benchmark), share)]
    if selected:
        return selected
    if not config.data.train:
        raise InputError("audit has no problems: name a benchmark or a file of problems after the models")
    log.info("no benchmark is named, so the problems are from data.train")
    problems = load_problems(config, needs.with_slots(load_data_slots(config, ROLES), verdict))
    return [Case("train", n, problems[n]) for n in spaced_indices(len(problems), count)]


def _summarise(rows: Sequence[AuditedSolution], has_labels: bool, continuations: int) -> AuditSummary:
    """Compare the verifier with the estimated labels and, if `has_labels`, both of them with the user's labels."""
    confusions = {"verifier_against_estimate": [StepConfusion.of(row.estimate, row.judgements) for row in rows]}
    if has_labels:
        labelled = [(row.step_labels, row) for row in rows if row.step_labels]
        confusions["estimate_against_labels"] = [StepConfusion.of(labels, row.estimate) for labels, row in labelled]
        confusions["verifier_against_labels"] = [StepConfusion.of(labels, row.judgements) for labels, row in labelled]
    counts = Counter(label for row in rows for label in row.estimate)
    return AuditSummary(
        solutions=len(rows),
        correct=sum(row.correct for row in rows),
        unreadable=sum(row.judgements is None for row in rows),
        steps={"right": counts[True], "wrong": counts[False], "unknown": counts[None]},
        step_label_errors=sum(has_labels and row.step_labels is None for row in rows),
        figures={name: step_estimates(matrices) for name, matrices in confusions.items()},
        continuations=continuations,
        reference_assisted=any(row.reference_assisted for row in rows),
    )


def _format_summary(summary: AuditSummary) -> Iterator[str]:
    unreadable = f"{summary.unreadable} have no readable judgements"
    yield f"{summary.solutions} solutions, of which {summary.correct} are right, and {unreadable}."
    step_counts = "{right} steps are right, {wrong} wrong and {unknown} unknown".format_map(summary.steps)
    yield f"By their continuations, {step_counts}."
    if not summary.steps["wrong"]:
        yield "No step is known to be wrong: use problems that the generator solves only sometimes."
    if summary.reference_assisted:
        yield f"Note that {REFERENCE_ASSISTED}."
    for name, metrics in summary.figures.items():
        yield f"\n{_COMPARISON_TITLES[name]}, with 95% intervals"
        for metric, (value, low, high) in metrics.items():
            yield f"  {metric:24}{value:.2f}  ({low:.2f} to {high:.2f})"
