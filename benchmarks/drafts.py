"""How many tokens a pass gains from drafts of each length, by replaying real solutions.

As vLLM's suffix method does, a draft continues the longest earlier match of the text's end: in the request itself, or
in the solutions that its engine has finished. vLLM also lets equal matches vote, which is left out here.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import harness

DEPTH = 24  # of a match
LENGTHS = (1, 3, 7, 15, 31)
WAKE = 160  # solutions on one engine
TAIL = 1000  # tokens into a solution

Matches = dict[tuple[int, ...], tuple[Sequence[int], int]]  # by the tokens before it: a text, and a place in it


def remember(matches: Matches, text: Sequence[int], place: int, shortest: int) -> None:
    for length in range(shortest, min(DEPTH, place) + 1):
        matches[tuple(text[place - length : place])] = text, place


def agreeing(text: Sequence[int], start: int, finished: Matches) -> Iterator[int]:
    """At each place of the response, how many tokens of an endless draft would be accepted."""
    own: Matches = {}
    for place in range(1, len(text)):
        ends = (tuple(text[place - length : place]) for length in range(min(DEPTH, place), 0, -1))
        source, at = next(filter(None, (own.get(end) or finished.get(end) for end in ends)), ((), 0))
        draft = source[at : min(at + max(LENGTHS), place if source is text else len(source))]
        if place >= start:
            yield next((n for n, token in enumerate(draft) if [token] != text[place + n : place + n + 1]), len(draft))
        remember(own, text, place, shortest=1)


def replay(solutions: Sequence[tuple[list[int], list[int]]]) -> list[dict[str, float]]:
    """Of (prompt, response). Within a wake the shorter ones finish first."""
    passes = Counter[tuple[int, bool]]()
    tokens = Counter[tuple[int, bool]]()
    for first in range(0, len(solutions), WAKE):
        finished: Matches = {}
        for prompt, response in sorted(solutions[first : first + WAKE], key=lambda each: len(each[1])):
            accepted = list(agreeing(prompt + response, len(prompt), finished))
            for length in LENGTHS:
                place = 0
                while place < len(accepted):
                    gained = 1 + min(length, accepted[place])
                    passes[length, place >= TAIL] += 1
                    tokens[length, place >= TAIL] += gained
                    place += gained
            for place in range(len(response)):
                remember(finished, response, place, shortest=2)
    return [
        {
            "drafts": length,
            "tokens_a_pass": sum(tokens[length, late] for late in (False, True))
            / sum(passes[length, late] for late in (False, True)),
            "in_the_tail": tokens[length, True] / max(1, passes[length, True]),
        }
        for length in LENGTHS
    ]


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="ProcessBench's")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    encode = AutoTokenizer.from_pretrained(arguments.tokenizer).encode
    rows = [row for path in arguments.files for row in json.loads(path.read_bytes())]
    figures = replay([(encode(row["problem"]), encode("\n\n".join(row["steps"]))) for row in rows])
    harness.print_table(f"Tokens a pass, over {len(rows)} solutions", figures)
    if arguments.json:
        print(json.dumps({"rows": figures}))


if __name__ == "__main__":
    main()
