"""`tango-fast distill`: a teacher solves every problem, or verifies every solution, to make examples for `sft`.

Each reply is graded and added to the journal as it arrives. The answers to train on are then selected from the journal.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path
from threading import Event

from tango_fast.checkpoint.folder import Row, lock_run_folder, rendered_prompt_path
from tango_fast.checkpoint.record import read_record
from tango_fast.checkpoint.resume import RunStart
from tango_fast.commands.distill_endpoint import Reply
from tango_fast.commands.distill_journal import JOURNAL_FILE, SELECTED_FILE, Journal
from tango_fast.commands.distill_teachers import ask_teacher, local_teacher, remote_teacher
from tango_fast.commands.startup.earlier_run import compare_with_earlier_run, find_earlier_run
from tango_fast.commands.startup.job import Job, Models
from tango_fast.commands.startup.models import find_sampling_models
from tango_fast.commands.startup.preflight import check_roles
from tango_fast.commands.startup.service import InferenceService
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Command, Config
from tango_fast.config.unused import unused_in_distill
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import load_problems, load_solutions
from tango_fast.data.rows import normalise_name
from tango_fast.data.store import Problems
from tango_fast.errors import Fault, InputError, RunError, Stopped, collect_log_messages, log, warn
from tango_fast.grading.graders import Graders
from tango_fast.planning.hardware import Hardware
from tango_fast.planning.sampling import plan_sampling
from tango_fast.records import NEEDS_CORRECT, Problem, mostly_failed
from tango_fast.runtime import signals
from tango_fast.runtime.files import json_lines, write_text
from tango_fast.runtime.status import activity, format_duration
from tango_fast.text.parsing import WELL_FORMED, parse_solution, solution_format
from tango_fast.text.prompts import render_prompt
from tango_fast.text.template import load_data_slots

_MIN_ANSWERS_TO_STOP = 32  # Failures of a user's function stop a run early only after this many answers.
# An answer's row has these columns, besides its question, its reference answer and those that the templates name.
_OWN_COLUMNS = {"index", "response", "truncated", "regrade", "well_formed", "right", "verification", "agrees"}
_OWN_COLUMNS |= {"failed", "fault", "reasoning", "refused", "all", "prompt_tokens", "response_tokens"}


def distill(config: Config) -> None:
    """Ask the teacher for the answers that the run folder does not have yet, and select those to fine-tune on."""
    job, start = prepare_distillation(config)
    config = job.config
    folder = Path(config.run.dir)
    service = None if config.distill.endpoint else InferenceService(config, job.models, job.hooks)
    record = replace(start.record, paths=service.description if service else "an endpoint")
    with lock_run_folder(folder), signals.handle_stop_signals(*signals.STOP_SIGNALS):
        journal = Journal(job, changed_keys={change.key for change in start.changes})
        replace(start, record=record).write_run_metadata(journal.saved_count)
        write_text(rendered_prompt_path(folder, config.distill.role), _show_first_prompt(job))
        _collect_answers(job, service, journal)
        with activity("selecting the answers"):
            _write_selection(config, journal.finish())


@activity("checking the config, data and teacher")
def prepare_distillation(config: Config) -> tuple[Job, RunStart]:
    """Validate the config, data and teacher, without touching the run folder. The cheap checks come first."""
    role = config.distill.role
    with collect_log_messages() as messages:
        config, earlier = find_earlier_run(config, unused_in_distill(config), JOURNAL_FILE, SELECTED_FILE)
        with closing(Graders(config)) as graders:
            problems = _read_problems(config, graders)
        check_roles(config, [role])
        if config.distill.endpoint:  # No model is loaded here.
            models = Models({}, {}, "torch", plan_sampling(config, {}, Hardware(1, 1, 0, 0)))
        else:
            models = find_sampling_models(config, [role])
        job = Job(config, problems, models, graders.hooks)
        return job, compare_with_earlier_run(Command.DISTILL, job, [role], earlier, messages)


def _show_first_prompt(job: Job) -> str:
    role = job.config.distill.role
    prompter = job.models.prompters.get(role)
    return prompter.show_prompt(job.problems[0]) if prompter else render_prompt(job.config, role, job.problems[0])


def _read_problems(config: Config, graders: Graders) -> Problems:
    """Read the problems for a teacher to solve, or with their solutions for it to verify."""
    reward = graders.hooks.reward
    columns = RequiredColumns.for_hooks(reward)
    verdict = graders.hooks.verdict
    if config.distill.role == "generator":
        if columns.answer == "required":  # A teacher can solve a problem that cannot be graded.
            columns = replace(columns, answer="optional")
        # The verifier's columns are copied to the answers too, so that a teacher can go on to verify those.
        problems = load_problems(config, replace(columns, slots=tuple(load_data_slots(config, config.roles))))
    elif verdict.takes("logprobs", "tokens"):
        raise InputError(
            "verifier.verdict takes logprobs or tokens, but distill keeps only texts: name another function"
        )
    elif config.scorer.generative:
        columns = columns.with_slots(load_data_slots(config, ["verifier"]), verdict)
        problems = load_solutions(config, columns, graders.tag_steps)
    else:
        raise InputError("distill.role = 'verifier' writes verifications: leave verifier.kind at generative")
    taken = _OWN_COLUMNS.intersection(map(normalise_name, problems[0].cells))
    if taken:
        raise InputError(f"a template has {{row.{min(taken)}}}, but distill writes a column of that name: rename yours")
    if config.distill.keep == "right" and reward.needs_reference_answer and not any(p.answer for p in problems):
        raise InputError(
            "distill.keep = 'right', but no problem has a reference answer: set data.answer, or use distill.keep=all"
        )
    return problems


def _collect_answers(job: Job, service: InferenceService | None, journal: Journal) -> None:
    """Grade the saved replies that need it and then the teacher's new ones, and add them all to the journal.

    The teacher runs on `service`, or behind `distill.endpoint` if that is None. A stop signal or a failing user's
    function ends the requests, and is raised once the replies that are already paid for have been saved.
    """
    config = job.config
    stop = Event()
    fault = None
    replies: Iterator[tuple[int, Reply]]
    replies = takewhile(lambda _: not (fault or signals.stop_signal()), journal.ungraded.items())
    with closing(journal), closing(Graders(config, job.hooks)) as graders, ExitStack() as stack:
        stack.callback(_log_tokens, journal)  # The total matters most when a server's quota has ended the run.
        progress = stack.enter_context(activity("starting the teacher"))
        if journal.unanswered:
            teacher = stack.enter_context(local_teacher(job, service) if service else remote_teacher(config, stop))
            replies = chain(replies, ask_teacher(teacher, job, journal, stop))
        describe_progress = _progress_describer(journal, len(job.problems))
        progress.text = describe_progress()
        for index, reply in replies:
            row = _grade_reply(config, graders, index, job.problems[index], reply)
            journal.add(row)
            progress.text = describe_progress()
            if row.get("regrade"):
                fault = Fault(f"grading.reward gave a score of 2 or more, {NEEDS_CORRECT}", Hooks.reward.key)
            if len(journal.answers) >= _MIN_ANSWERS_TO_STOP:
                fault = fault or _find_failing_function(journal)
            if fault:
                stop.set()
    if signals.stop_signal():
        raise Stopped(signals.stop_signal(), "stopped: run the same command to go on")
    fault = fault or _find_failing_function(journal)
    if fault:
        replace(read_record(Path(config.run.dir)), fault=fault).write()  # A resume then accepts the fixed function.
        raise RunError(fault.message)


def _progress_describer(journal: Journal, total: int) -> Callable[[], str]:
    """Return a function that describes the journal's progress. The time left goes by the teacher's new answers."""
    began = time.monotonic()
    earlier = total - len(journal.unanswered)

    def describe() -> str:
        done = len(journal.answers)
        text = f"{done:,} of {total:,} answers, {journal.tokens}"
        if done <= earlier:
            return text
        return f"{text}, {format_duration((time.monotonic() - began) * (total - done) / (done - earlier))} left"

    return describe


def _log_tokens(journal: Journal) -> None:
    """Log the teacher's tokens for all the saved answers, those of earlier runs included."""
    reason = "; an answer has no count if the server sent no `usage`, or an earlier version saved it"
    log.info("the teacher used %s%s", journal.tokens, reason if journal.tokens.uncounted_answers else "")
    ungraded = len(journal.ungraded.keys() - journal.answers.keys())
    if ungraded:
        log.info("that leaves out %d saved answers, which have yet to be graded again", ungraded)


def _find_failing_function(journal: Journal) -> Fault | None:
    """Return why the run must stop, if one of the user's functions failed on most of the answers."""
    for key, count in journal.failure_counts.items():
        if mostly_failed(count, len(journal.answers)):
            remedy = "fix it, and run the same command to grade the saved answers again"
            return Fault(f"{key} failed or timed out on {count} of {len(journal.answers)} answers: {remedy}", key)
    return None


def _grade_reply(config: Config, graders: Graders, index: int, problem: Problem, reply: Reply) -> Row:
    """Grade the solution that the teacher wrote or verified, and return its row for the journal.

    If a user's function failed, the row has its config key under `failed`, and a resume grades the row again.
    """
    style = config.generator.step_style
    is_solving = config.distill.role == "generator"
    solution = graders.parse(reply.text).result() if is_solving else parse_solution(problem.solution, style)
    can_grade = problem.answer or not graders.hooks.reward.needs_reference_answer
    grade = graders.grade(problem, solution).result() if can_grade else None
    row: Row = {"index": index, "question": problem.question, "answer": problem.answer, "response": solution.text}
    row = {normalise_name(column): cell for column, cell in problem.cells.items()} | row
    row["truncated"] = reply.truncated
    failed_key = Hooks.reward.key if grade and not grade.known else ""
    failed_key = Hooks.step_style.key if solution.failed else failed_key
    correct = grade.correct if grade and grade.known else None
    if grade and grade.is_ambiguous and (config.distill.keep == "right" or not is_solving):
        row["regrade"] = True  # The run stops, and the reward that it resumes with grades all the answers again.
    if is_solving:
        row["well_formed"] = not reply.truncated and solution_format(solution, style) >= WELL_FORMED
        row["right"] = correct and not reply.truncated
    else:
        verdict = graders.read_verdict(problem, solution, reply.text).result()
        failed_key = failed_key or (Hooks.verdict.key if verdict.failed else "")
        row["verification"] = reply.text
        row["well_formed"] = not reply.truncated and verdict.format_score >= WELL_FORMED
        row["right"] = correct
        row["agrees"] = row["well_formed"] and not failed_key and verdict.final == correct
    if failed_key and not reply.refused:
        row["failed"] = failed_key
    if reply.prompt_tokens is not None:
        row |= {"prompt_tokens": reply.prompt_tokens, "response_tokens": reply.response_tokens}
    return row | {key: getattr(reply, key) for key in ("fault", "reasoning", "refused") if getattr(reply, key)}


def _write_selection(config: Config, rows: Sequence[Row]) -> None:
    """Write the rows to fine-tune on, and log a summary of all the rows.

    Solutions are selected by `distill.keep`. A verification is selected if its verdict agrees with the grade.
    """
    column = config.distill.keep if config.distill.role == "generator" else "agrees"
    kept = [row for row in rows if row.get(column, not row.get("refused"))]  # No row has a column named "all".
    path = Path(config.run.dir, SELECTED_FILE)
    write_text(path, json_lines(kept))
    counts = Counter(key for row in rows for key, value in row.items() if value)
    tally = ", ".join(f"{counts[key]} {key.replace('_', '-')}" for key in ("well_formed", "right", "truncated"))
    log.info("%d answers: %s; kept %d in %s", len(rows), tally, len(kept), path)
    incomplete = [f"row {row['index'] + 1} ({row['fault']})" for row in rows if "fault" in row]
    if incomplete:
        refused = counts["refused"]
        remedy = f"; the same command asks again for the {refused} that were refused" if refused else ""
        warn("%d rows have no complete answer, such as %s%s", len(incomplete), ", ".join(incomplete[:3]), remedy)
    for key, count in Counter(row["failed"] for row in rows if "failed" in row).items():
        warn("%s failed or timed out on %d answers; the same command grades them again", key, count)
    if counts["reasoning"]:
        warn("%d answers have a think block, so their reasoning has a column that sft ignores", counts["reasoning"])
    if column == "agrees":
        log.info("their verdicts agree with the grade; %d are of right solutions", sum(row["right"] for row in kept))
