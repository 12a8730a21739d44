"""The journal of `distill`, which lets a stopped run resume without asking the teacher for any answer twice."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tango_fast.checkpoint.folder import Row
from tango_fast.checkpoint.migrate import PAID_REPLIES, read_paid_replies, was_refused
from tango_fast.commands.distill_endpoint import Reply, no_answer_error
from tango_fast.commands.startup.job import Job
from tango_fast.errors import InputError
from tango_fast.runtime.files import json_lines, mark_superseded, unused_path, write_text

JOURNAL_FILE = "answers.jsonl"
SELECTED_FILE = "distilled.jsonl"


@dataclass
class TokenCount:
    """The tokens that the teacher read and wrote for some answers.

    An answer has no counts if its endpoint sent none, or if an earlier version saved it. Its tokens are not estimated.
    """

    prompt: int = 0
    response: int = 0
    counted_answers: int = 0
    uncounted_answers: int = 0

    def add(self, row: Row) -> None:
        if "prompt_tokens" in row and "response_tokens" in row:
            self.prompt += row["prompt_tokens"]
            self.response += row["response_tokens"]
            self.counted_answers += 1
        else:
            self.uncounted_answers += 1

    def __str__(self) -> str:
        known = f"{self.prompt:,} prompt and {self.response:,} response tokens"
        if not self.uncounted_answers:
            return known
        if not self.counted_answers:
            return "an unknown number of tokens"
        return f"{known}, plus an unknown number for {self.uncounted_answers:,} of the answers"


class Journal:
    """The file answers.jsonl. Each answer is appended as it arrives, and `finish` sorts the file.

    A row is identified by its problem's index. If the file has several rows for an index, the last one counts.

    Attributes:
        saved_count: The number of answers that the file held when this run began.
        answers: The graded rows, from this run and earlier ones.
        ungraded: The replies that earlier runs saved, but which must be graded again.
        unanswered: The problems that the teacher must be asked for.
        refused_before: The problems that the endpoint refused in an earlier run. They are asked for again.
        failure_counts: The number of rows on which each user's function has failed in this run, by config key.
        tokens: The teacher's tokens for all of `answers`.
    """

    def __init__(self, job: Job, changed_keys: set[str]) -> None:
        """Load what earlier runs saved. If any of the `changed_keys` affects grades, all of it is graded again."""
        self._config = job.config
        self._path = Path(job.config.run.dir, JOURNAL_FILE)
        rows = _read_rows(self._path)
        if changed_keys & {"data.train", "grading.tolerance", *(hook.key for hook in job.hooks)}:
            rows = _match_to_problems(rows, job, self._path)
        self.refused_before = {index for index, row in rows.items() if row.get("refused", was_refused(row))}
        rows = {index: row for index, row in rows.items() if index not in self.refused_before}
        self.saved_count = len(rows)
        ungraded = {index: Reply(**reply) for index, reply in read_paid_replies(self._path.parent) if index not in rows}
        ungraded |= {index: _as_reply(row) for index, row in rows.items() if row.get("failed") or row.get("regrade")}
        self.ungraded = ungraded
        self.answers = {index: row for index, row in rows.items() if index not in ungraded}
        self.unanswered = [index for index in range(len(job.problems)) if index not in rows and index not in ungraded]
        self.failure_counts = Counter[str]()
        self.tokens = TokenCount()
        for row in self.answers.values():
            self.tokens.add(row)
        self._refusals: dict[int, Row] = {}
        self._file = self._path.open("a", buffering=1)

    def add(self, row: Row) -> None:
        """Save a graded row. A refusal stays in memory until `finish` can tell whether the row itself caused it."""
        if row.get("refused"):
            self._refusals[row["index"]] = row
        else:
            self.answers[row["index"]] = row
            self.tokens.add(row)
            self._file.write(json_lines([row]))
        if "failed" in row:
            self.failure_counts[row["failed"]] += 1

    def close(self) -> None:
        self._file.close()

    def finish(self) -> list[Row]:
        """Rewrite the closed file in the problems' order, with the refusals, and return its rows.

        Raise a RunError if the refusals may not be the rows' own doing. If most rows were refused, a setting must be
        wrong, and no refusal is saved. A server error may pass, so it is accepted only when a later run gets it again.
        """
        refusals = self._refusals
        rows = [row for _, row in sorted((self.answers | refusals).items())]
        mostly_refused = len(refusals) > len(self.answers)
        if not mostly_refused:
            write_text(self._path, json_lines(rows))
        new_server_errors = {index for index, row in refusals.items() if row["refused"] >= 500} - self.refused_before
        if mostly_refused or new_server_errors:
            first = min(new_server_errors or refusals)
            which_rows = f"row {first + 1} and {len(refusals) - 1} more"
            raise no_answer_error(self._config, which_rows, refusals[first]["fault"])
        return rows


def _read_rows(path: Path) -> dict[int, Row]:
    """Return a journal's rows by their index, and cut off any line that a crash left incomplete."""
    rows = {}
    size = 0
    with path.open("ab+") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or b"\0" in line:
                break
            try:
                row = json.loads(line)
                rows[int(row["index"])] = row
            except (ValueError, LookupError, TypeError):
                raise InputError(
                    f"{path}, row {number} was edited: undo that, and edit {SELECTED_FILE} instead"
                ) from None
            size += len(line)
        file.truncate(size)
    return rows


def _match_to_problems(rows: Mapping[int, Row], job: Job, path: Path) -> dict[int, Row]:
    """Give each saved row to the problem that now has its question, mark it to be graded again, and rewrite the file.

    If any row has moved or lost its problem, the old journal is kept under another name.
    """
    is_verifying = job.config.distill.role == "verifier"
    by_prompt: dict[tuple[str, str], deque[Row]] = defaultdict(deque)
    for _, row in sorted(rows.items()):
        by_prompt[row["question"], row["response"] if is_verifying else ""].append(row)
    matched = {}
    for index, problem in enumerate(job.problems):
        candidates = by_prompt.get((problem.question, problem.solution if is_verifying else ""))
        if candidates:
            matched[index] = candidates.popleft()
    if matched != rows:
        write_text(unused_path(path), json_lines(rows.values()))
        if path.with_name(PAID_REPLIES).exists():  # That file identifies its rows only by their indices.
            mark_superseded(path.with_name(PAID_REPLIES))
    matched = {index: row | {"index": index, "regrade": True} for index, row in matched.items()}
    write_text(path, json_lines(matched.values()))
    return matched


def _as_reply(row: Row) -> Reply:
    """Recover the teacher's reply from a graded row."""
    text = row["verification" if "verification" in row else "response"]
    reply = Reply(text, row["truncated"], row.get("fault", ""), row.get("reasoning", ""))
    return reply._replace(prompt_tokens=row.get("prompt_tokens"), response_tokens=row.get("response_tokens"))
