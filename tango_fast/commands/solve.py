"""`tango-fast solve`: samples solutions to each question, and picks one by the verifier's votes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from tango_fast.commands.startup.questions import InferenceCall, check_count, print_result
from tango_fast.config.schema import Config
from tango_fast.data.load import read_problems
from tango_fast.errors import InputError
from tango_fast.evaluation.client import InferenceClient
from tango_fast.records import REFERENCE_ASSISTED, Choice, Problem, Question
from tango_fast.runtime.status import activity


def solve(
    config: Config, questions: Iterable[Question], samples: int, votes: int, loaded: InferenceClient | None = None
) -> list[Choice]:
    """Return a choice among `samples` solutions to each question. The models are loaded unless `loaded` has them."""
    if isinstance(questions, str | Mapping):
        raise InputError(f"questions is one {'string' if isinstance(questions, str) else 'row'}: give a list of them")
    call = _prepare_call(config, samples, votes, loaded)
    return _choose_solutions(call, call.read_questions(list(questions)), samples, votes)


def _prepare_call(config: Config, samples: int, votes: int, loaded: InferenceClient | None = None) -> InferenceCall:
    check_count("samples", samples, 1)
    check_count("votes", votes, 0)
    return InferenceCall(config, ["generator", "verifier"] if votes else ["generator"], loaded)


@activity("solving")
def _choose_solutions(call: InferenceCall, problems: Sequence[Problem], samples: int, votes: int) -> list[Choice]:
    with call.client() as client:
        texts = [[sample.text for sample in row] for row in client.solve(problems, range(samples))]
        parsed = client.parse(texts) if votes else []
        pairs = [(problem, solution) for problem, row in zip(problems, parsed, strict=False) for solution in row]
        reviews = client.verify(pairs, votes) if votes else []
        return [
            client.choose(problem.question, texts[n], reviews[n * samples : (n + 1) * samples])
            for n, problem in enumerate(problems)
        ]


def print_choices(config: Config, question: str, file: str | None, samples: int, votes: int, as_json: bool) -> None:
    """Solve one question, or every question in a file, and print each chosen solution."""
    call = _prepare_call(config, samples, votes)
    problems = list(read_problems(file, config.data, call.needs)) if file else call.read_questions([question])
    for choice in _choose_solutions(call, problems, samples, votes):
        best = choice.candidates[choice.chosen]
        majority = choice.candidates[choice.majority].answer
        count = sum(candidate.answer == best.answer for candidate in choice.candidates)
        approval = f", and {best.review.approval:.0%} of the verifier's votes pass it" if best.review else ""
        if best.review and best.review.score is not None:
            judge = "verifier" if best.review.verifications else "reward model"
            approval = f", and the {judge} scores it {best.review.score:.3f}"
        verdict = f"Answer: {best.answer} ({count} of {samples} solutions give it{approval}); majority vote: {majority}"
        lines = [choice.question, best.solution, verdict if best.answer else "No solution has a \\boxed{} answer."]
        lines += [f"Note that {REFERENCE_ASSISTED}."] if best.review and best.review.reference_assisted else []
        print_result({"answer": choice.answer, "solution": choice.solution, **asdict(choice)}, lines, as_json)
