"""`tango-fast distill`: a teacher solves every problem once, or verifies every solution once, for `sft`.

answers.jsonl is the journal: each answer is added as it comes, and the file is put in order at the end.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice, takewhile
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event

from tqdm import tqdm

from tango_fast.checkpoint.folder import Row, lock_run_folder
from tango_fast.checkpoint.migrate import PAID_REPLIES, paid_replies, was_refused
from tango_fast.checkpoint.record import read_record
from tango_fast.checkpoint.resume import RunStart
from tango_fast.commands.distill_endpoint import Reply, unanswered
from tango_fast.commands.distill_teachers import Teacher, local_teacher, remote_teacher
from tango_fast.commands.startup.earlier_run import compare_with_earlier_run, find_earlier_run
from tango_fast.commands.startup.job import Job, Models
from tango_fast.commands.startup.models import find_sampling_models
from tango_fast.commands.startup.preflight import check_roles
from tango_fast.commands.startup.service import InferenceService
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Command, Config
from tango_fast.config.unused import unused_in_distill
from tango_fast.data.load import RequiredColumns, load_problems, load_solutions
from tango_fast.data.store import Problems
from tango_fast.errors import Fault, InputError, RunError, Stopped, collect_log_messages, log, warn
from tango_fast.grading.graders import Graders
from tango_fast.planning.choose import plan_sampling
from tango_fast.planning.hardware import Hardware
from tango_fast.records import NEEDS_CORRECT, Problem, mostly_failed
from tango_fast.runtime import signals
from tango_fast.runtime.files import json_lines, mark_superseded, unused_path, write_text
from tango_fast.text.parsing import WELL_FORMED, parse_solution, solution_format

ANSWERS = "answers.jsonl"
KEPT = "distilled.jsonl"
_MOST_REFUSALS = 64  # in a row; more are not the rows' fault
_DECIDE_GRADES = ("data.train", "grading.tolerance")  # as do the user's functions
_FEWEST_GRADES = 32  # Failures of the user's function stop a run early only after this many answers.


def prepare_distillation(config: Config) -> tuple[Job, RunStart]:
    """Validate the config, data and teacher, without touching the run folder. The cheap checks come first."""
    role = config.distill.role
    with collect_log_messages() as messages:
        config, earlier = find_earlier_run(config, unused_in_distill(config), ANSWERS, KEPT)
        with closing(Graders(config)) as graders:
            problems = _read_problems(config, graders)
        check_roles(config, [role])
        if config.distill.endpoint:  # No model is loaded here.
            models = Models({}, {}, "torch", plan_sampling(config, {}, Hardware(1, 1, 0, 0)))
        else:
            models = find_sampling_models(config, [role])
        job = Job(config, problems, models, graders.hooks)
        return job, compare_with_earlier_run(Command.DISTILL, job, [role], earlier, messages)


def _read_problems(config: Config, graders: Graders) -> Problems:
    """Read the problems for a teacher to solve, or with their solutions for it to verify."""
    reward = graders.hooks.reward
    columns = RequiredColumns.for_hooks(reward)
    if config.distill.role == "generator":
        problems = load_problems(
            config, replace(columns, answer="optional") if columns.answer == "required" else columns
        )
    elif config.scorer.generative:
        problems = load_solutions(config, columns, graders.tag_steps)
    else:
        raise InputError("distill.role = 'verifier' writes verifications: leave verifier.kind at generative")
    if config.distill.keep == "right" and reward.needs_reference_answer and not any(p.answer for p in problems):
        raise InputError(
            "distill.keep = 'right', but no problem has a reference answer: set data.answer, or keep others"
        )
    return problems


def distill(config: Config) -> None:
    job, start = prepare_distillation(config)
    config = job.config
    folder = Path(config.run.dir)
    role = config.distill.role
    service = None if config.distill.endpoint else InferenceService(config, job.models, job.hooks)
    with (
        lock_run_folder(folder),
        signals.handle_stop_signals(*signals.STOP_SIGNALS),
        closing(Graders(config, job.hooks)) as graders,
    ):
        answers = _read_journal(folder / ANSWERS)
        if any(change.key in (*_DECIDE_GRADES, *(hook.key for hook in job.hooks)) for change in start.changes):
            answers = _match_to_problems(answers, job, folder)
        refused_before = {index for index, row in answers.items() if row.get("refused", was_refused(row))}
        answers = {index: row for index, row in answers.items() if index not in refused_before}
        record = replace(start.record, paths=service.paths if service else "an endpoint")
        replace(start, record=record).write_run_metadata(len(answers))
        paid = {index: Reply(**reply) for index, reply in paid_replies(folder) if index not in answers}
        paid |= {index: _reply_in(row) for index, row in answers.items() if row.get("failed") or row.get("regrade")}
        answers = {index: row for index, row in answers.items() if index not in paid}
        left = [index for index in range(len(job.problems)) if index not in answers and index not in paid]
        refusals: dict[int, Row] = {}
        failures = Counter[str]()
        fault = None
        stop = Event()
        with (folder / ANSWERS).open("a", buffering=1) as journal, ExitStack() as stack:
            replies: Iterable[tuple[int, Reply]] = takewhile(
                lambda _: not (fault or signals.stop_signal()), paid.items()
            )
            if left:
                teacher = stack.enter_context(
                    local_teacher(config, service, job.plan.roles[role].live_requests)
                    if service
                    else remote_teacher(config)
                )
                stop = teacher.stop
                replies = chain(replies, _replies(teacher, job, left, refused_before))
            for index, reply in tqdm(
                replies, total=len(job.problems), initial=len(answers), unit="answer", disable=None
            ):
                row = _row(config, graders, index, job.problems[index], reply)
                (refusals if reply.refused else answers)[index] = row
                journal.write("" if reply.refused else json_lines([row]))
                failures.update([row["failed"]] if "failed" in row else [])
                if row.get("regrade"):
                    fault = Fault(f"grading.reward gave a score of 2 or more, {NEEDS_CORRECT}", Hooks.reward.key)
                if len(answers) >= _FEWEST_GRADES:
                    fault = fault or _function_fault(failures, len(answers))
                if fault:
                    stop.set()
        if signals.stop_signal():
            raise Stopped(signals.stop_signal(), "stopped: run the same command to go on")
        fault = fault or _function_fault(failures, len(answers))
        if fault:
            replace(read_record(folder), fault=fault).write()  # A resume then accepts the fixed function.
            raise RunError(fault.message)
        rows = [row for _, row in sorted((answers | refusals).items())]
        by_chance = [index for index, row in refusals.items() if row["refused"] >= 500 and index not in refused_before]
        if len(refusals) <= len(answers):  # more are not the rows' fault
            write_text(folder / ANSWERS, json_lines(rows))
        if len(refusals) > len(answers) or by_chance:
            first = min(by_chance or refusals)
            raise unanswered(config, f"row {first + 1} and {len(refusals) - 1} more", refusals[first]["fault"])
        _select(rows, folder / KEPT, config.distill.keep if role == "generator" else "agrees")


def _match_to_problems(answers: Mapping[int, Row], job: Job, folder: Path) -> dict[int, Row]:
    """Give each saved answer to the problem that now has its question, and mark it to be graded again.

    If any answer has moved or lost its problem, the old journal is kept under another name.
    """
    verifying = job.config.distill.role == "verifier"
    by_prompt: dict[tuple[str, str], deque[Row]] = defaultdict(deque)
    for _, row in sorted(answers.items()):
        by_prompt[row["question"], row["response"] if verifying else ""].append(row)
    matched = {}
    for index, problem in enumerate(job.problems):
        rows = by_prompt.get((problem.question, problem.solution if verifying else ""))
        if rows:
            matched[index] = rows.popleft()
    if matched != answers:
        write_text(unused_path(folder / ANSWERS), json_lines(answers.values()))
        if (folder / PAID_REPLIES).exists():  # It knows its rows only by their numbers.
            mark_superseded(folder / PAID_REPLIES)
    matched = {index: row | {"index": index, "regrade": True} for index, row in matched.items()}
    write_text(folder / ANSWERS, json_lines(matched.values()))
    return matched


def _function_fault(failures: Counter[str], answers: int) -> Fault | None:
    """Return why the run must stop, if one of the user's functions failed on most of the answers."""
    for key, count in failures.items():
        if mostly_failed(count, answers):
            remedy = "fix it, and run the same command to grade the saved answers again"
            return Fault(f"{key} failed or timed out on {count} of {answers} answers: {remedy}", key)
    return None


def _reply_in(row: Row) -> Reply:
    text = row["verification" if "verification" in row else "response"]
    return Reply(text, row["truncated"], row.get("fault", ""), row.get("reasoning", ""))


def _read_journal(path: Path) -> dict[int, Row]:
    """A line that a crash left unfinished is cut off."""
    answers = {}
    size = 0
    with path.open("ab+") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or b"\0" in line:
                break
            try:
                row = json.loads(line)
                answers[int(row["index"])] = row
            except (ValueError, LookupError, TypeError):
                raise InputError(
                    f"{path}, row {number} was edited: restore the file, and edit {KEPT} instead"
                ) from None
            size += len(line)
        file.truncate(size)
    return answers


def _replies(
    teacher: Teacher, job: Job, rows: Sequence[int], refused_before: Container[int]
) -> Iterator[tuple[int, Reply]]:
    """As they come. After a failure or a signal, nothing more is asked."""
    unasked = iter(rows)
    flying: dict[Future[Reply], int] = {}
    done = SimpleQueue[Future[Reply]]()
    failure: BaseException | None = None
    in_a_row = 0
    while True:
        if failure or signals.stop_signal():
            teacher.stop.set()
        stopping = teacher.stop.is_set()
        for index in islice(unasked, 0 if stopping else teacher.window - len(flying)):
            future = teacher.ask(index, job.problems[index])
            flying[future] = index
            future.add_done_callback(done.put)
        if not flying or (stopping and not teacher.costs_money):
            break
        try:
            future = done.get(timeout=0.2)
        except Empty:
            continue
        index = flying.pop(future)
        if not isinstance(future.exception(), signals.Interrupted):
            failure = failure or future.exception()
        if not future.exception():
            reply = future.result()
            in_a_row = in_a_row + (index not in refused_before) if reply.refused else 0
            if in_a_row >= _MOST_REFUSALS:
                failure = failure or unanswered(job.config, f"{in_a_row} rows in a row", reply.fault)
            yield index, reply
    if failure and not signals.stop_signal():
        raise failure


def _row(config: Config, graders: Graders, index: int, problem: Problem, reply: Reply) -> Row:
    style = config.generator.step_style
    solving = config.distill.role == "generator"
    solution = graders.parse(reply.text).result() if solving else parse_solution(problem.solution, style)
    grade = (
        graders.grade(problem, solution).result()
        if problem.answer or not graders.hooks.reward.needs_reference_answer
        else None
    )
    row: Row = {"index": index, "question": problem.question, "answer": problem.answer, "response": solution.text}
    row["truncated"] = reply.truncated
    failed = Hooks.reward.key if grade and not grade.known else ""
    failed = Hooks.step_style.key if solution.failed else failed
    correct = grade.correct if grade and grade.known else None
    if grade and grade.is_ambiguous and (config.distill.keep == "right" or not solving):
        row["regrade"] = True  # The run stops, and the reward that it resumes with grades all the answers again.
    if solving:
        row["well_formed"] = not reply.truncated and solution_format(solution, style) >= WELL_FORMED
        row["right"] = correct and not reply.truncated
    else:
        verdict = graders.read_verdict(reply.text, solution).result()
        failed = failed or (Hooks.verdict.key if verdict.failed else "")
        row["verification"] = reply.text
        row["well_formed"] = not reply.truncated and verdict.format_score >= WELL_FORMED
        row["right"] = correct
        row["agrees"] = row["well_formed"] and not failed and verdict.final == correct
    if failed and not reply.refused:
        row["failed"] = failed
    return row | {key: getattr(reply, key) for key in ("fault", "reasoning", "refused") if getattr(reply, key)}


def _select(rows: Sequence[Row], path: Path, keep: str) -> None:
    kept = [row for row in rows if row.get(keep, not row.get("refused"))]
    write_text(path, json_lines(kept))
    counts = Counter(key for row in rows for key, value in row.items() if value)
    tally = ", ".join(f"{counts[key]} {key.replace('_', '-')}" for key in ("well_formed", "right", "truncated"))
    log.info("%d answers: %s; kept %d in %s", len(rows), tally, len(kept), path)
    faults = [f"row {row['index'] + 1} ({row['fault']})" for row in rows if "fault" in row]
    if faults:
        again = f"; the same command asks again for the {counts['refused']} that were refused" * bool(counts["refused"])
        warn("%d rows have no whole answer, such as %s%s", len(faults), ", ".join(faults[:3]), again)
    for key, count in Counter(row["failed"] for row in rows if "failed" in row).items():
        warn("%s failed or timed out on %d answers; the same command grades them again", key, count)
    if counts["reasoning"]:
        warn("%d answers have a think block, so their reasoning has a column that sft ignores", counts["reasoning"])
    if keep == "agrees":
        log.info("their verdicts agree with the grade; %d are of right solutions", sum(row["right"] for row in kept))
