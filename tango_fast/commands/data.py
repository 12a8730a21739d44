"""`tango-fast data show`: prints the problems as the trainer would read them."""

import json
import sys

from tango_fast.config.schema import Config
from tango_fast.data.load import load_problems
from tango_fast.errors import collect_log_messages


def print_problems(config: Config) -> None:
    """Print each problem of `data.train` as a line of JSON, and then the counts and warnings to stderr."""
    with collect_log_messages() as messages:
        problems = load_problems(config)
    for problem in problems:
        print(json.dumps({"question": problem.question, "answer": problem.answer}))
    print(*(message.text for message in messages), sep="\n", file=sys.stderr)
