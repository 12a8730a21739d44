"""The teacher of `distill`, which is a model on this machine's engines or behind an OpenAI-compatible server."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Event
from typing import NamedTuple

from tango_fast.commands.distill_endpoint import Endpoint, Reply, no_answer_error
from tango_fast.commands.distill_journal import Journal
from tango_fast.commands.startup.job import Job
from tango_fast.commands.startup.service import InferenceService
from tango_fast.config.schema import Config
from tango_fast.evaluation.client import build_request
from tango_fast.records import Completion, Problem
from tango_fast.runtime import signals

# An engine is sent this many times the requests that it can run at once, so that one long answer never leaves it idle.
_OVERSUBSCRIPTION = 4
_MAX_REFUSALS_IN_A_ROW = 64  # So many refusals point to a wrong setting, and not to the rows.


class Teacher(NamedTuple):
    """A way to request replies from a teacher model.

    Attributes:
        submit: A function that takes a problem's index and the problem, and starts the request.
        max_in_flight: The number of requests that may be unanswered at once.
        costs_money: Whether replies are paid for. If so, even a run that is stopping waits for those it has requested.
    """

    submit: Callable[[int, Problem], Future[Reply]]
    max_in_flight: int
    costs_money: bool = False


@contextmanager
def local_teacher(job: Job, service: InferenceService) -> Iterator[Teacher]:
    """Start the service's engines, and yield a teacher that samples from them."""
    role = job.config.distill.role
    with service.started() as (client, pool):
        prompter = client.prompters[role]

        def submit(index: int, problem: Problem) -> Future[Reply]:
            prompt = prompter.build_prompt(problem)
            request = build_request(job.config, role, prompt, index)
            reply = Future[Reply]()

            def set_reply(sampled: Future[Completion]) -> None:
                if sampled.exception():
                    reply.set_exception(sampled.exception())
                else:
                    completion = sampled.result()
                    answer = Reply(prompter.read(completion), completion.truncated)
                    reply.set_result(answer._replace(prompt_tokens=len(prompt), response_tokens=len(completion.tokens)))

            if request:
                pool.submit(role, replace(request, stop="")).add_done_callback(set_reply)
            else:  # The prompt is too long, so the teacher never reads it.
                reply.set_result(Reply(truncated=True, prompt_tokens=0, response_tokens=0))
            return reply

        yield Teacher(submit, _OVERSUBSCRIPTION * job.plan.roles[role].live_requests * len(pool.engines[role]))


@contextmanager
def remote_teacher(config: Config, stop: Event) -> Iterator[Teacher]:
    """Yield a teacher that asks `distill.endpoint`. Once `stop` is set, it neither sends nor retries a request."""
    endpoint = Endpoint(config, stop)
    concurrency = config.distill.concurrency
    with endpoint.client, ThreadPoolExecutor(concurrency) as threads:
        try:
            yield Teacher(lambda *args: threads.submit(endpoint.complete, *args), concurrency, costs_money=True)
        finally:
            stop.set()


def ask_teacher(teacher: Teacher, job: Job, journal: Journal, stop: Event) -> Iterator[tuple[int, Reply]]:
    """Request a reply to each of the journal's unanswered problems, and yield its index and reply as they arrive.

    Nothing more is requested once `stop` is set, as it is by a signal or a failed request. That failure is raised last.
    """
    unasked = iter(journal.unanswered)
    in_flight: dict[Future[Reply], int] = {}
    finished = SimpleQueue[Future[Reply]]()
    error: BaseException | None = None
    refusals_in_a_row = 0
    while True:
        if error or signals.stop_signal():
            stop.set()
        is_stopping = stop.is_set()
        for index in islice(unasked, 0 if is_stopping else teacher.max_in_flight - len(in_flight)):
            future = teacher.submit(index, job.problems[index])
            in_flight[future] = index
            future.add_done_callback(finished.put)
        if not in_flight or (is_stopping and not teacher.costs_money):
            break
        try:
            future = finished.get(timeout=0.2)
        except Empty:
            continue
        index = in_flight.pop(future)
        if not isinstance(future.exception(), signals.Interrupted):
            error = error or future.exception()
        if not future.exception():
            reply = future.result()
            # A row that an earlier run saw refused is expected to be refused again, so it is not counted.
            refusals_in_a_row = refusals_in_a_row + (index not in journal.refused_before) if reply.refused else 0
            if refusals_in_a_row >= _MAX_REFUSALS_IN_A_ROW:
                error = error or no_answer_error(job.config, f"{refusals_in_a_row} rows in a row", reply.fault)
            yield index, reply
    if error and not signals.stop_signal():
        raise error
