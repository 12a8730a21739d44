"""The rows that each training step adds to metrics.jsonl and samples.jsonl."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from statistics import fmean, pstdev

import torch

from tango_fast.algorithm.advantages import token_advantages
from tango_fast.algorithm.rewards import step_rewards
from tango_fast.checkpoint.folder import Row
from tango_fast.config.schema import ROLES, Config, Role
from tango_fast.evaluation.step_truth import StepConfusion, step_scores
from tango_fast.model.info import ModelInfo
from tango_fast.records import Attempt, EngineWork, Grade, Group, Response, StepLabels, StepResult
from tango_fast.runtime.trace import PhaseTimes
from tango_fast.trainer.micro_batches import forward_flops

LabelsByAttempt = Mapping[Attempt, StepLabels | None]  # The labels are None where `eval.step_labels` failed.
_CPU = torch.device("cpu")

# This maps the suffix of each `seconds_` metric to its phase in the trace. The first five add up to the trainer's
# time, and the engines decode at the same time as those.
_PHASES = {
    "waiting": "wait",
    "update": "update",
    "wake": "wake",
    "sleep": "sleep",
    "offload": "offload",
    "generator_engine": "generator engine",
    "verifier_engine": "verifier engine",
}

# Each of these metrics counts the verifications with one pair of (solution is correct, final judgement).
CONFUSION = {
    f"{grade}_{final}": (label, judgement)
    for grade, label in (("right", True), ("wrong", False))
    for final, judgement in (("passed", True), ("failed", False), ("unread", None))
}


def _mean(values: Iterable[float]) -> float | None:
    """Return the mean of the values, or None if there are none."""
    values = list(values)
    return fmean(values) if values else None


def balanced_accuracy(confusion: Mapping[str, int], min_cases: int = 1) -> float | None:
    """Return the mean recall of both classes from the `CONFUSION` counts, or None if a class has too few cases."""
    right, wrong = (sum(confusion[key] for key in CONFUSION if CONFUSION[key][0] == label) for label in (True, False))
    if min(right, wrong) < min_cases:
        return None
    return (confusion["right_passed"] / right + confusion["wrong_failed"] / wrong) / 2


def learning_metrics(result: StepResult) -> Row:
    """Return a step's metrics of the update, the rewards, the solutions and the verifications.

    The metrics of solutions and verifications include the groups that were filtered out of the batch.
    """
    episodes = [*result.episodes, *result.dropped]
    attempts = [attempt for episode in episodes for attempt in episode.attempts]
    verifications = [verification for attempt in attempts for verification in attempt.verifications]
    verdicts = [(attempt.grade, verdict) for attempt in attempts for verdict in attempt.verdicts if not verdict.failed]
    finals = [(grade.correct, verdict.final) for grade, verdict in verdicts if grade.known]
    confusion = {name: finals.count(pair) for name, pair in CONFUSION.items()}
    responses = (response for group in result.groups for response in group.responses)
    rewards = [float(response.reward) for response in responses if not response.failed]
    verifier_grades = [sample.grade for sample in verifications if sample.grade]
    return {
        "step": result.plan.step,
        "role": result.plan.role,
        **asdict(result.stats),
        **result.scorer_metrics,
        "reward": _mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        **_part_means("reward", [attempt.grade for attempt in attempts]),
        **_part_means("verifier_reward", verifier_grades),
        "groups_sampled": len(episodes),
        "staleness": max(result.staleness.values()),
        "alpha": result.plan.alpha,
        "accuracy": _mean(attempt.grade.correct for attempt in attempts if attempt.grade.known),
        "solution_tokens": _mean(len(attempt.solution.completion.tokens) for attempt in attempts),
        "solution_format": _mean(attempt.solution.format_score for attempt in attempts),
        "solution_truncated": _mean(attempt.solution.completion.truncated for attempt in attempts),
        "solution_steps": _mean(len(attempt.solution.step_ends) for attempt in attempts),
        "verifier_accuracy": _mean(grade == final for grade, final in finals),
        "verifier_balanced_accuracy": balanced_accuracy(confusion),
        "verifier_says_correct": _mean(final for _, final in finals if final is not None),
        "wrong_pass_rate": _mean(final is True for correct, final in finals if not correct),
        **_step_reward_metrics(attempts),
        **confusion,
        "verification_tokens": _mean(len(sample.completion.tokens) for sample in verifications),
        "verification_format": _mean(verdict.format_score for _, verdict in verdicts),
        "verification_truncated": _mean(sample.completion.truncated for sample in verifications),
        "verification_usable": _mean(verdict.judgements is not None for _, verdict in verdicts),
        "too_long_to_verify": sum(attempt.was_sent_to_verifier and not attempt.verdicts for attempt in attempts),
        "no_answer": sum(attempt.grade.status == "no_answer" for attempt in attempts),
        "grader_timeouts": sum(attempt.grade.status == "timeout" for attempt in attempts),
        "grader_errors": sum(attempt.grade.status == "error" for attempt in attempts),
        "ambiguous_scores": sum(attempt.grade.is_ambiguous for attempt in attempts),
        "step_style_errors": sum(attempt.solution.parsed.failed for attempt in attempts),
        "verdict_errors": sum(sample.verdict.failed for sample in verifications),
        "verifier_reward_errors": sum(not grade.known for grade in verifier_grades),
    }


def _part_means(prefix: str, grades: Sequence[Grade]) -> Row:
    """Return the mean of each number that a user's reward function returned beside its score."""
    names = sorted({name for grade in grades for name in grade.parts})
    return {f"{prefix}/{name}": _mean(grade.parts[name] for grade in grades if name in grade.parts) for name in names}


def source_metrics(result: StepResult) -> Row:
    """Return the accuracy on each data source in the batch."""
    grades: dict[str, list[bool]] = defaultdict(list)
    for episode in (*result.episodes, *result.dropped):
        grades[episode.problem.source] += [attempt.grade.correct for attempt in episode.attempts if attempt.grade.known]
    return {f"accuracy/{name}": _mean(grades[name]) for name in sorted(grades)}


def _step_reward_metrics(attempts: Sequence[Attempt]) -> Row:
    """Return the mean step reward, and the share of solutions that got no step rewards.

    Both cover the solutions that were due to be judged. In a step that judges any, these include the solutions without
    steps, although those are never sent to the verifier.
    """
    judged = {attempt for attempt in attempts if attempt.was_sent_to_verifier or attempt.grade.step_rewards}
    due = [attempt for attempt in attempts if judged and (attempt in judged or not attempt.solution.step_ends)]
    by_solution = [step_rewards(attempt) for attempt in due]
    return {
        "step_reward": _mean(fmean(fmean(rewards or [0]) for rewards in by_verdict) for by_verdict in by_solution),
        "unverifiable": _mean(not any(by_verdict) for by_verdict in by_solution),
    }


def step_label_metrics(labelled: LabelsByAttempt) -> Row:
    """Return how well the judgements of steps agree with `eval.step_labels`, and how often that function failed."""
    confusions = [
        StepConfusion.of(labels, verdict.judgements)
        for attempt, labels in labelled.items()
        for verdict in attempt.verdicts
        if labels and not verdict.failed
    ]
    return {**step_scores(confusions), "step_label_errors": sum(labels is None for labels in labelled.values())}


def speed_metrics(
    result: StepResult, infos: Mapping[Role, ModelInfo], seconds: float, ranks: Sequence[PhaseTimes], peak_flops: float
) -> Row:
    """Return the throughput of a step that took `seconds`, and the mean time that the ranks spent in each phase.

    `peak_flops` is the number of FLOPs a second that one rank's device reaches in a matrix multiplication.
    """
    sampled = _sampled_groups(result)
    tokens = sum(len(response) for groups in sampled.values() for group in groups for response in group.responses)
    sampling_flops = sum(forward_flops(sampled[role], info) for role, info in infos.items())
    scoring_flops = result.scorer_metrics.get("reward_model_flops") or 0.0
    work = sum(result.work.values(), EngineWork())
    return {
        "seconds": seconds,
        **{f"seconds_{name}": fmean(rank.seconds.get(key, 0.0) for rank in ranks) for name, key in _PHASES.items()},
        **{f"{role}_passes": result.work.get(role, EngineWork()).passes for role in ROLES},
        "draft_acceptance": work.accepted / work.drafted if work.drafted else None,
        "tokens_per_second_per_gpu": tokens / seconds / len(ranks),
        "sampled_tokens": tokens,
        "sampling_flops": sampling_flops,
        "share_of_ceiling": (result.stats.flops + scoring_flops + sampling_flops) / seconds / len(ranks) / peak_flops,
    }


def _sampled_groups(result: StepResult) -> dict[Role, list[Group]]:
    """Return everything that each role's engine sampled, grouped by prompt, since a prompt is computed only once."""
    groups: dict[Role, list[Group]] = {"generator": [], "verifier": []}
    for episode in (*result.episodes, *result.dropped):
        solutions = tuple(Response(attempt.solution.completion) for attempt in episode.attempts)
        groups["generator"].append(Group(episode.index, episode.prompt, solutions))
        for attempt in episode.attempts:
            if attempt.verifier_prompt is not None and attempt.verifications:
                verifications = tuple(Response(sample.completion) for sample in attempt.verifications)
                groups["verifier"].append(Group(episode.index, attempt.verifier_prompt, verifications))
    return groups


def sample_rows(result: StepResult, config: Config, labelled: LabelsByAttempt | None = None) -> Iterator[Row]:
    """Yield a row of samples.jsonl for each response in a selection of the step's groups.

    These are the first `log.samples` groups, and up to as many more in which the verifier and the grader disagree.
    """
    episodes = {episode.index: episode for episode in result.episodes}
    plan = result.plan
    count = config.log.samples

    def has_disagreement(group: Group) -> bool:
        graded = (attempt for attempt in episodes[group.index].attempts if attempt.grade.known)
        return any(verdict.final == (not attempt.grade.correct) for attempt in graded for verdict in attempt.verdicts)

    for group in (*result.groups[:count], *islice(filter(has_disagreement, result.groups[count:]), count)):
        episode = episodes[group.index]
        advantages = token_advantages(group.responses, result.advantage_params, plan.alpha, _CPU, "torch")
        by_response = advantages.split(list(map(len, group.responses)))
        for index, (response, advantage) in enumerate(zip(group.responses, by_response, strict=True)):
            # A generator's group has one response for each solution, and a verifier's has one for each verification.
            attempt = episode.attempts[index if plan.role == "generator" else 0]
            vote = 0 if plan.role == "generator" else index
            verdict = attempt.verdicts[vote] if attempt.verdicts else None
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
                "verification": attempt.verifications[vote].text if attempt.verifications else scores or None,
                "judgements": verdict and verdict.judgements,
                "final": verdict and verdict.final,
                **({"probability": verdict.probability} if verdict and verdict.probability is not None else {}),
                **(
                    {"step_probabilities": verdict.step_probabilities} if verdict and verdict.step_probabilities else {}
                ),
                **({"steps": [step.body for step in attempt.solution.parsed.steps]} if config.hooks.step_style else {}),
                **({"step_rewards": attempt.grade.step_rewards} if attempt.grade.step_rewards else {}),
                **({"step_labels": labelled.get(attempt)} if labelled else {}),
            }
