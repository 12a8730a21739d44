"""A generator step stops a verification at its final judgement, and continues it if that came too soon."""

import time
from contextlib import closing

import pytest
from support import completion, tiny_config

from tango_fast.grading.graders import Graders
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.plan import Plan
from tango_fast.records import Problem, StepPlan
from tango_fast.rollout.episodes import Rollout, RolloutWorkers, Sampler
from tango_fast.rollout.event_loop import EventLoop
from tango_fast.rollout.requests import RequestTable
from tango_fast.text.parsing import STEP_JUDGEMENTS_END, VERIFICATION_END
from tango_fast.text.prompts import Prompter

STEPS = "<step_verification><step>\\boxed{INCORRECT}</step></step_verification>"
FINAL = "<final_verification>\\boxed{INCORRECT}</final_verification>"


class Reciter:
    """An engine that says one text, as far as a request lets it. Asked again, it can only go on."""

    def __init__(self, tokenizer, text):
        self.tokenizer, self.text, self.requests = tokenizer, text, []

    def submit_all(self, futures):
        for request, future in futures.items():
            self.requests.append(request)
            if request.stop:
                head, stop, self.text = self.text.partition(request.stop)
                tokens = self.tokenizer.encode(head + stop)
            else:
                tokens = [*self.tokenizer.encode(self.text), self.tokenizer.eos_token_id]
            future.set_result(completion(tokens))


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        (STEPS + FINAL, [VERIFICATION_END]),
        (FINAL + STEPS, [VERIFICATION_END, STEP_JUDGEMENTS_END]),
        (f"<think>{FINAL}</think>{STEPS}{FINAL}", [VERIFICATION_END] * 2),
        (f"<think>{FINAL}</think>{FINAL}{STEPS}", [VERIFICATION_END, VERIFICATION_END, STEP_JUDGEMENTS_END]),
    ],
)
def test_the_steps_are_judged_wherever_the_final_judgement_stands(tmp_path, text, stops):
    config, tokenizer = (
        tiny_config(tmp_path, "algorithm.problems=1", "verifier.max_response_tokens=512"),
        tiny_tokenizer(),
    )
    engines = {"generator": Reciter(tokenizer, "<step>t</step>"), "verifier": Reciter(tokenizer, text + " runaway" * 9)}
    samplers = {
        role: Sampler(config.roles[role], Prompter(config, role, tokenizer, (tokenizer.eos_token_id,)), engine)
        for role, engine in engines.items()
    }
    with closing(EventLoop()) as loop, closing(Graders(config)) as graders:
        requests = RequestTable(0, engines, {}, loop.notify)
        workers = RolloutWorkers(samplers, graders, loop, lambda *_: [Problem("cat", "t")])
        for role in engines:
            requests.release(role, [1])
        plan = StepPlan(1, "generator", 1, 1, 0.1)
        rollout = Rollout(config, plan, Plan(1, 1), workers, requests)
        loop.call(rollout.start)
        while loop.call(lambda: rollout.unfinished):
            time.sleep(0.01)
        (episode,) = loop.call(rollout.take_finished).episodes
    assert episode.attempts[0].verifications[0].verdict.judgements == (False,)
    assert [request.stop for request in engines["verifier"].requests] == stops
    verification = episode.attempts[0].verifications[0]
    assert verification.text == text and len(verification.completion.logprobs) == len(verification.completion.tokens)
    first, *rest = engines["verifier"].requests
    for number, request in enumerate(rest, 1):
        cut = request.prompt[len(first.prompt) :]
        assert tokenizer.decode(cut) == VERIFICATION_END.join([*text.split(VERIFICATION_END)[:number], ""])
        assert request.max_tokens == first.max_tokens - len(cut)
    assert len({request.seed for request in (first, *rest)}) == len(stops)
