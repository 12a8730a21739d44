"""What a step leaves in metrics.jsonl and samples.jsonl."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from statistics import fmean, pstdev

import torch

from tango_fast.algorithm.advantages import token_advantages
from tango_fast.checkpoint.folder import Row
from tango_fast.config.schema import ROLES, Config, Role
from tango_fast.evaluation.step_truth import StepConfusion, step_scores
from tango_fast.model.info import ModelInfo
from tango_fast.records import Attempt, EngineWork, Group, Response, StepLabels, StepResult
from tango_fast.runtime.trace import PhaseTimes
from tango_fast.trainer.micro_batches import forward_flops

Labelled = Mapping[Attempt, StepLabels | None]  # None where the user's function failed

# The first five divide the trainer's time. The engines decode beside them.
_SPANS = {
    "waiting": "wait",
    "update": "update",
    "wake": "wake",
    "sleep": "sleep",
    "offload": "offload",
    "generator_engine": "generator engine",
    "verifier_engine": "verifier engine",
}


# Counts of verifications, by (grade, final judgement).
CONFUSION = {
    f"{grade}_{final}": (label, judgement)
    for grade, label in (("right", True), ("wrong", False))
    for final, judgement in (("passed", True), ("failed", False), ("unread", None))
}


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def balanced_accuracy(cases: Sequence[tuple[bool, bool | None]]) -> float | None:
    """From (grade, final judgement) pairs: the mean of both classes' recalls; None if one is absent."""
    right = _mean(final == grade for grade, final in cases if grade)
    wrong = _mean(final == grade for grade, final in cases if not grade)
    return None if right is None or wrong is None else (right + wrong) / 2


def learning_metrics(result: StepResult) -> Row:
    """Solutions count whether or not their group was kept."""
    episodes = [*result.episodes, *result.dropped]
    plan = result.plan
    attempts = [attempt for episode in episodes for attempt in episode.attempts]
    checks = [(attempt, sample) for attempt in attempts for sample in attempt.verifications]
    read = [(attempt.grade, verdict) for attempt in attempts for verdict in attempt.verdicts if not verdict.failed]
    finals = [(grade.correct, verdict.final) for grade, verdict in read if grade.known]
    rewards = [float(r.reward) for group in result.groups for r in group.responses if not r.failed]
    parts = [attempt.grade.parts for attempt in attempts]
    return {
        "step": plan.step,
        "role": plan.role,
        **asdict(result.stats),
        **result.scorer_metrics,
        "reward": _mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        **{
            f"reward/{name}": _mean(each[name] for each in parts if name in each)
            for name in sorted(set().union(*parts))
        },
        "groups_sampled": len(episodes),
        "staleness": max(result.staleness.values()),
        "alpha": plan.alpha,
        "accuracy": _mean(attempt.grade.correct for attempt in attempts if attempt.grade.known),
        "solution_tokens": _mean(len(attempt.solution.completion.tokens) for attempt in attempts),
        "solution_format": _mean(attempt.solution.format_score for attempt in attempts),
        "solution_truncated": _mean(attempt.solution.completion.truncated for attempt in attempts),
        "solution_steps": _mean(len(attempt.solution.step_ends) for attempt in attempts),
        "verifier_accuracy": _mean(grade == final for grade, final in finals),
        "verifier_balanced_accuracy": balanced_accuracy(finals),
        "verifier_says_correct": _mean(final for _, final in finals if final is not None),
        "wrong_pass_rate": _mean(final is True for correct, final in finals if not correct),
        **_step_reward_figures(attempts),
        **{name: finals.count(pair) for name, pair in CONFUSION.items()},
        "verification_tokens": _mean(len(sample.completion.tokens) for _, sample in checks),
        "verification_format": _mean(verdict.format_score for _, verdict in read),
        "verification_truncated": _mean(sample.completion.truncated for _, sample in checks),
        "verification_usable": _mean(verdict.judgements is not None for _, verdict in read),
        "too_long_to_verify": sum(a.was_sent_to_verifier and not a.verdicts for a in attempts),
        "no_answer": sum(attempt.grade.status == "no_answer" for attempt in attempts),
        "grader_timeouts": sum(attempt.grade.status == "timeout" for attempt in attempts),
        "grader_errors": sum(attempt.grade.status == "error" for attempt in attempts),
        "ambiguous_scores": sum(attempt.grade.is_ambiguous for attempt in attempts),
        "step_style_errors": sum(attempt.solution.parsed.failed for attempt in attempts),
        "verdict_errors": sum(sample.verdict.failed for _, sample in checks),
    }


def source_metrics(result: StepResult) -> Row:
    grades: dict[str, list[bool]] = defaultdict(list)
    for episode in (*result.episodes, *result.dropped):
        grades[episode.problem.source] += [attempt.grade.correct for attempt in episode.attempts if attempt.grade.known]
    return {f"accuracy/{name}": _mean(grades[name]) for name in sorted(grades)}


def _step_reward_figures(attempts: Sequence[Attempt]) -> Row:
    """Of the solutions that were to be verified. One with no steps never is, and counts with those."""
    asked = {each for each in attempts if each.was_sent_to_verifier or each.grade.step_rewards}
    judged = [each.step_rewards() for each in attempts if asked and (each in asked or not each.solution.step_ends)]
    return {
        "step_reward": _mean(fmean(fmean(each or [0]) for each in row) for row in judged),
        "unverifiable": _mean(not any(row) for row in judged),
    }


def step_label_metrics(labelled: Labelled) -> Row:
    tallies = [
        StepConfusion.of(labels, verdict.judgements)
        for attempt, labels in labelled.items()
        for verdict in attempt.verdicts
        if labels and not verdict.failed
    ]
    return {**step_scores(tallies), "step_label_errors": sum(labels is None for labels in labelled.values())}


def speed_metrics(
    result: StepResult, shapes: Mapping[Role, ModelInfo], seconds: float, spent: Sequence[PhaseTimes], ceiling: float
) -> Row:
    """`spent` is each rank's, and `ceiling` one rank's FLOPs a second."""
    sampled = _sampled(result)
    tokens = sum(len(response) for groups in sampled.values() for group in groups for response in group.responses)
    sampling = sum(forward_flops(sampled[role], shape) for role, shape in shapes.items())
    work = sum(result.work.values(), EngineWork())
    scoring = result.scorer_metrics.get("reward_model_flops") or 0.0
    return {
        "seconds": seconds,
        **{f"seconds_{name}": fmean(rank.seconds.get(key, 0.0) for rank in spent) for name, key in _SPANS.items()},
        **{f"{role}_passes": result.work.get(role, EngineWork()).passes for role in ROLES},
        "draft_acceptance": work.accepted / work.drafted if work.drafted else None,
        "tokens_per_second_per_gpu": tokens / seconds / len(spent),
        "sampled_tokens": tokens,
        "sampling_flops": sampling,
        "share_of_ceiling": (result.stats.flops + scoring + sampling) / seconds / len(spent) / ceiling,
    }


def _sampled(result: StepResult) -> dict[Role, list[Group]]:
    """Each engine's work, as groups whose prompt it computes once."""
    groups: dict[Role, list[Group]] = {"generator": [], "verifier": []}
    for episode in (*result.episodes, *result.dropped):
        solutions = tuple(Response(attempt.solution.completion) for attempt in episode.attempts)
        groups["generator"].append(Group(episode.index, episode.prompt, solutions))
        for attempt in episode.attempts:
            if attempt.verifier_prompt is not None and attempt.verifications:
                verifications = tuple(Response(sample.completion) for sample in attempt.verifications)
                groups["verifier"].append(Group(episode.index, attempt.verifier_prompt, verifications))
    return groups


def sample_rows(result: StepResult, config: Config, labelled: Labelled | None = None) -> Iterator[Row]:
    """A row for each response of `count` groups, and of as many more in which verifier and grader disagree."""
    episodes = {episode.index: episode for episode in result.episodes}
    plan = result.plan
    count = config.log.samples

    def disagree(group: Group) -> bool:
        attempts = episodes[group.index].attempts
        labelled = (attempt for attempt in attempts if attempt.grade.known)
        return any(verdict.final == (not a.grade.correct) for a in labelled for verdict in a.verdicts)

    for group in (*result.groups[:count], *islice(filter(disagree, result.groups[count:]), count)):
        episode = episodes[group.index]
        lengths = list(map(len, group.responses))
        advantages = token_advantages(
            group.responses, result.advantage_params, plan.alpha, torch.device("cpu"), "torch"
        )
        for member, (response, advantage) in enumerate(zip(group.responses, advantages.split(lengths), strict=True)):
            attempt = episode.attempts[member if plan.role == "generator" else 0]
            number = 0 if plan.role == "generator" else member
            verdict = attempt.verdicts[number] if attempt.verdicts else None
            scores = " ".join(f"{score:.3f}" for score in attempt.step_scores or ())
            yield {
                "step": plan.step,
                "role": plan.role,
                "group": group.index,
                "source": episode.problem.source,
                "question": episode.problem.question,
                "answer": episode.problem.answer,
                "solution": attempt.solution.text,
                "correct": attempt.grade.correct if attempt.grade.known else None,
                "reward": float(response.reward),
                "advantage": advantage.mean().item(),
                "verification": attempt.verifications[number].text if attempt.verifications else scores or None,
                "judgements": verdict and verdict.judgements,
                "final": verdict and verdict.final,
                **({"steps": [step.body for step in attempt.solution.parsed.steps]} if config.hooks.step_style else {}),
                **({"step_rewards": attempt.grade.step_rewards} if attempt.grade.step_rewards else {}),
                **({"step_labels": labelled.get(attempt)} if labelled else {}),
            }
