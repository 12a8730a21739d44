"""The message with which `train` and `sft` end: where the models are, and which commands to run next."""

import shlex
from pathlib import Path

from tango_fast.checkpoint.record import read_record
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config


def describe_finished_training(config: Config) -> str:
    """Return the message for an RL run that has reached its last step."""
    folder = Path(config.run.dir)
    models = [f"The {role} is in {folder / role}." for role in read_record(folder).trained if (folder / role).is_dir()]
    # Saved runs do not load custom code, so the commands name the user's functions again.
    named = config.hooks.named
    functions = [f"{hook.key}={named[hook.key]}" for hook in (Hooks.step_style, Hooks.verdict) if hook.key in named]
    reward = [f"{Hooks.reward.key}={named[Hooks.reward.key]}"] if Hooks.reward.key in named else []
    benchmarks = [] if config.eval.benchmarks else ["BENCHMARK_OR_FILE"]
    votes = [] if config.verifier.enabled else ["--votes", "0"]
    run = _as_argument(folder)
    commands = {
        "see the curves and samples": ["report", run],
        "score the models": ["eval", run, *benchmarks, *functions, *reward],
        "try them on a problem": ["solve", run, *functions, *votes, "--question", "QUESTION"],
    }
    return _format_message(f"Training has finished after {config.run.steps} steps. {' '.join(models)}", commands)


def describe_finished_sft(config: Config) -> str:
    """Return the message for an SFT run that has reached its last step."""
    role = config.sft.role
    model = Path(config.run.dir, role)
    commands = {"start RL from it": ["train", "CONFIG", f"{role}.model={model}"]}
    return _format_message(f"SFT has finished after {config.run.steps} steps. The {role} is in {model}.", commands)


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _format_message(summary: str, commands: dict[str, list[str]]) -> str:
    lines = {purpose: shlex.join(["tango-fast", *words]) for purpose, words in commands.items()}
    width = max(map(len, lines.values()))
    return "\n".join([summary, "Next:", *(f"  {line:{width}}  # {purpose}" for purpose, line in lines.items())])
