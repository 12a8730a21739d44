"""`tango-fast solve`: samples solutions to each question, and picks one by the verifier's votes."""

from collections.abc import Iterable
from dataclasses import asdict

from tango_fast.commands.startup.questions import check_count, check_item, print_result
from tango_fast.commands.startup.service import inference_client
from tango_fast.config.schema import Config
from tango_fast.data.load import RequiredColumns, read_problems
from tango_fast.errors import InputError
from tango_fast.evaluation.client import InferenceClient
from tango_fast.records import Choice


def solve(
    config: Config, questions: Iterable[str], samples: int, votes: int, loaded: InferenceClient | None = None
) -> list[Choice]:
    """Return a choice among `samples` solutions to each question. The models are loaded unless `loaded` has them."""
    if isinstance(questions, str):
        raise InputError("questions is one string: give a list of them")
    check_count("samples", samples, 1)
    check_count("votes", votes, 0)
    stripped = []
    for number, question in enumerate(questions, 1):
        check_item(number, question)
        stripped.append(question.strip())
    with inference_client(config, ["generator", "verifier"] if votes else ["generator"], loaded) as client:
        texts = [[sample.text for sample in row] for row in client.solve(stripped, range(samples))]
        parsed = client.parse(texts) if votes else []
        pairs = [(question, solution) for question, row in zip(stripped, parsed, strict=False) for solution in row]
        reviews = client.verify(pairs, votes) if votes else []
        return [client.choose(q, texts[n], reviews[n * samples : (n + 1) * samples]) for n, q in enumerate(stripped)]


def print_choices(config: Config, question: str, file: str | None, samples: int, votes: int, as_json: bool) -> None:
    """Solve one question, or every question in a file, and print each chosen solution."""
    questions = [question]
    if file:
        questions = [problem.question for problem in read_problems(file, config.data, RequiredColumns("unread"))]
    for choice in solve(config, questions, samples, votes):
        best = choice.candidates[choice.chosen]
        majority = choice.candidates[choice.majority].answer
        count = sum(candidate.answer == best.answer for candidate in choice.candidates)
        approval = f", and {best.review.approval:.0%} of the verifier's votes pass it" if best.review else ""
        if best.review and best.review.score is not None:
            approval = f", and the reward model scores it {best.review.score:.3f}"
        verdict = f"Answer: {best.answer} ({count} of {samples} solutions give it{approval}); majority vote: {majority}"
        lines = [choice.question, best.solution, verdict if best.answer else "No solution has a \\boxed{} answer."]
        print_result({"answer": choice.answer, "solution": choice.solution, **asdict(choice)}, lines, as_json)
