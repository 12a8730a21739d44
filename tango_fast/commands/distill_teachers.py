"""Who answers for `distill`: a model on this machine's engines, or an OpenAI-compatible server."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Event
from typing import NamedTuple

from tango_fast.commands.distill_endpoint import Endpoint, Reply
from tango_fast.commands.startup.service import InferenceService
from tango_fast.config.schema import Config
from tango_fast.evaluation.client import sampling_request
from tango_fast.records import Completion, Problem

_AHEAD = 4  # loads of requests in flight, so that one long answer leaves no engine idle


class Teacher(NamedTuple):
    ask: Callable[[int, Problem], Future[Reply]]  # of a row's number and its problem
    window: int  # how many may be asked at once
    stop: Event  # Once it is set, no request is sent or repeated.
    costs_money: bool = False  # so what has been asked is waited for, even by a run that is stopping


@contextmanager
def local_teacher(config: Config, service: InferenceService, live_requests: int) -> Iterator[Teacher]:
    role = config.distill.role
    with service.started() as (client, pool):
        prompter = client.prompters[role]

        def ask(index: int, problem: Problem) -> Future[Reply]:
            asked = sampling_request(config, role, prompter.build_prompt(problem), index)
            reply = Future[Reply]()

            def read(sampled: Future[Completion]) -> None:
                if sampled.exception():
                    reply.set_exception(sampled.exception())
                else:
                    reply.set_result(Reply(prompter.read(sampled.result()), sampled.result().truncated))

            if asked:
                pool.submit(role, replace(asked, stop="")).add_done_callback(read)
            else:
                reply.set_result(Reply(truncated=True))
            return reply

        yield Teacher(ask, _AHEAD * live_requests * len(pool.engines[role]), Event())


@contextmanager
def remote_teacher(config: Config) -> Iterator[Teacher]:
    endpoint = Endpoint(config)
    with endpoint.client, ThreadPoolExecutor(config.distill.concurrency) as threads:
        try:
            yield Teacher(
                lambda index, problem: threads.submit(endpoint.complete, index, problem),
                config.distill.concurrency,
                endpoint.stop,
                costs_money=True,
            )
        finally:
            endpoint.stop.set()
