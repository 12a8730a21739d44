"""Measures the tokens per forward pass of speculative decoding at each draft length, by replaying real solutions.

As in vLLM's suffix decoding, a draft continues the longest earlier match of the text's end. The match may be in the
request itself, or in a solution that its engine has finished. vLLM also lets equal matches vote, which is left out.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import harness

MAX_MATCH_TOKENS = 24
DRAFT_LENGTHS = (1, 3, 7, 15, 31)
SOLUTIONS_PER_PHASE = 160  # One engine samples this many solutions in a rollout phase.
TAIL_START = 1000  # The tokens of a response from this position on are also reported separately.

# This maps a run of tokens to the last text that held it, and the position in that text just after the run.
Matches = dict[tuple[int, ...], tuple[Sequence[int], int]]


def add_matches(matches: Matches, text: Sequence[int], position: int, shortest: int) -> None:
    """Record every run of at least `shortest` tokens that ends just before this position."""
    for length in range(shortest, min(MAX_MATCH_TOKENS, position) + 1):
        matches[tuple(text[position - length : position])] = text, position


def count_accepted_tokens(text: Sequence[int], prompt_length: int, finished: Matches) -> Iterator[int]:
    """Yield, for each position of the response, how many tokens of the longest draft would be accepted there."""
    in_request: Matches = {}
    for position in range(1, len(text)):
        suffixes = (tuple(text[start:position]) for start in range(max(0, position - MAX_MATCH_TOKENS), position))
        matches = (in_request.get(suffix) or finished.get(suffix) for suffix in suffixes)
        source, start = next(filter(None, matches), ((), 0))
        draft = source[start : min(start + max(DRAFT_LENGTHS), position if source is text else len(source))]
        if position >= prompt_length:
            pairs = zip(draft, text[position : position + len(draft)], strict=False)
            yield len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        add_matches(in_request, text, position, shortest=1)


def replay(solutions: Sequence[tuple[list[int], list[int]]]) -> list[dict[str, float]]:
    """Decode the (prompt, response) pairs again, and return the tokens per pass for each draft length.

    Within a rollout phase the shorter responses finish first, so the longer ones can draft from them.
    """
    # Both are keyed by the draft length, and by whether the pass is in the tail of its response.
    passes = Counter[tuple[int, bool]]()
    tokens = Counter[tuple[int, bool]]()
    for first in range(0, len(solutions), SOLUTIONS_PER_PHASE):
        finished: Matches = {}
        for prompt, response in sorted(solutions[first : first + SOLUTIONS_PER_PHASE], key=lambda pair: len(pair[1])):
            accepted = list(count_accepted_tokens(prompt + response, len(prompt), finished))
            for length in DRAFT_LENGTHS:
                position = 0
                while position < len(accepted):
                    gained = 1 + min(length, accepted[position])
                    passes[length, position >= TAIL_START] += 1
                    tokens[length, position >= TAIL_START] += gained
                    position += gained
            for position in range(len(response)):
                add_matches(finished, response, position, shortest=2)
    return [
        {
            "drafts": n,
            "tokens_a_pass": (tokens[n, False] + tokens[n, True]) / (passes[n, False] + passes[n, True]),
            "in_the_tail": tokens[n, True] / max(1, passes[n, True]),
        }
        for n in DRAFT_LENGTHS
    ]


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="ProcessBench's JSON files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    encode = AutoTokenizer.from_pretrained(arguments.tokenizer).encode
    rows = [row for path in arguments.files for row in json.loads(path.read_bytes())]
    results = replay([(encode(row["problem"]), encode("\n\n".join(row["steps"]))) for row in rows])
    harness.print_table(f"Tokens per pass, over {len(rows)} solutions", results)
    if arguments.json:
        print(json.dumps({"rows": results}))


if __name__ == "__main__":
    main()
