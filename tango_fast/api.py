"""The Python API. Each call loads its models once, so give it everything at once. docs/api.md describes it."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from tango_fast.config import Config
from tango_fast.config_file import build_config
from tango_fast.errors import InputError
from tango_fast.records import Choice, Review

Models = Config | str | Path  # a config, or the path of a run's folder, a model's or a config


def train(config: Config) -> Path:
    """Train, or resume what `run.dir` holds. Returns that folder."""
    from tango_fast.commands import train

    if not isinstance(config, Config):
        raise InputError(f"train needs a Config, not {config!r}: pass it through load_config")
    train.train(build_config(asdict(config)))  # `dataclasses.replace` checks nothing
    return Path(config.run.dir)


def verify(models: Models, pairs: Iterable[tuple[str, str | Sequence[str]]], *, votes: int = 1) -> list[Review]:
    """Judge each (question, solution) step by step. A solution is a text, or a list of its steps."""
    from tango_fast.commands import ask

    return ask.verify(_config(models), pairs, votes)


def solve(models: Models, questions: Iterable[str], *, samples: int = 8, votes: int = 1) -> list[Choice]:
    """Sample solutions to each question, and pick one by the verifier's votes; with no votes, by majority."""
    from tango_fast.commands import ask

    return ask.solve(_config(models), questions, samples, votes)


def _config(models: Models) -> Config:
    from tango_fast.launch.trained import config_for

    return build_config(asdict(models)) if isinstance(models, Config) else config_for(models)
