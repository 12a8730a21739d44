"""The command line. Heavy imports wait until a command needs them, so that mistakes are reported at once."""

import os
import re
import select
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from tango_fast.config.load import build_config, parse_overrides, read_values
from tango_fast.config.schema import VERSION, Config, EngineConfig, RunConfig, Settings
from tango_fast.errors import InputError, RunError, Stopped, configure_logging, error_for, error_line, exit_status
from tango_fast.runtime.processes import fast_imports, under_torchrun
from tango_fast.runtime.signals import handling_signals


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


_FIRST = {
    "config": "a TOML file, or a shipped config's name, such as tiny or paper",
    "models": "a run's folder or one of its checkpoints, a model's folder or Hugging Face name, or a config",
    "file": "rows of answer and response",
}
_ALLOW_CHANGES = "resume although settings, data or functions have changed, and record the changes in run.json"


def _parser() -> ArgumentParser:
    parser = _Parser(prog="tango-fast", description="Train a generator and a verifier together (RL Tango).")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def command(name: str, about: str, first: str = "", words: str = "") -> ArgumentParser:
        own = commands.add_parser(name, help=about, description=about)
        if first:
            own.add_argument(first, help=_FIRST[first])
        if first or words:
            own.add_argument("words", nargs="*", default=[], metavar=words or "key=value", help="see docs/config.md")
        if name in ("plan", "doctor", "eval", "audit", "verify", "solve"):
            own.add_argument("--json", action="store_true", help="print the results as JSON")
        return own

    demo = command("demo", "watch two tiny models learn on a CPU, with no download", words="key=value")
    demo.add_argument("--out", type=Path, help="the run's folder (default: one under runs/); a stopped demo resumes")
    demo.add_argument("--seed", type=int, default=0)

    for name, about in (("train", "train both roles, or resume"), ("sft", "fine-tune one role on examples, or resume")):
        trains = command(name, about, "config")
        trains.add_argument("--allow-lr-change", action="store_true", help="resume with another learning rate")
        trains.add_argument("--allow-changes", action="store_true", help=_ALLOW_CHANGES)
    distill = command("distill", "have a teacher solve or verify, or resume", "config")
    distill.add_argument("--allow-changes", action="store_true", help=_ALLOW_CHANGES)

    benchmarks = "BENCHMARK[:FILE] | key=value"
    evaluate = command("eval", "score models on benchmarks", "models", benchmarks)
    evaluate.add_argument("--out", type=Path, help="a new folder for the samples (default: one under runs/)")

    audit = command("audit", "check a verifier's judgements against what steps lead to", "models", benchmarks)
    audit.add_argument("--problems", type=int, default=100, help="each gets one solution (default: 100)")
    audit.add_argument("--continuations", type=int, default=8, help="sampled from each step (default: 8)")
    audit.add_argument("--out", type=Path, help="a new folder for the steps' worth (default: one under runs/)")

    verify = command("verify", "judge a solution step by step", "models")
    solve = command("solve", "sample solutions, and pick one by the verifier's votes", "models")
    for each in (verify, solve):
        given = each.add_mutually_exclusive_group(required=True)
        given.add_argument("--file", help="many items, one a row")
        given.add_argument("--question")
        each.add_argument("--votes", type=int, default=1, help="verifications of a solution (default: 1, greedy)")
    verify.add_argument("--solution", help="in step tags, paragraphs or lines")
    solve.add_argument("--samples", type=int, default=8, help="solutions to a question (default: 8)")

    report = command("report", "write one HTML page for runs")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    report.add_argument("--align", choices=["steps", "updates", "gpu-time"], help="default: updates for several runs")
    report.add_argument("--out", type=Path, help="default: report.html in the first run's folder")

    export = command("export", "write one role of a checkpoint as a Hugging Face folder")
    export.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    export.add_argument("--role", choices=["generator", "verifier"], default="generator")
    export.add_argument("--out", type=Path, required=True, help="a new folder")
    export.add_argument("--step", type=int, help="default: the newest whole checkpoint")
    export.add_argument("--no-merge", dest="merge", action="store_false", help="write only the LoRA adapters, for peft")
    export.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="default: the run's")
    export.add_argument("--model", help="the model that the role started from, if it has moved")
    export.add_argument("--trust-remote-code", action="store_true", help="run that model's own tokenizer code")

    experiment = command("experiment", "train several arms of a config over seeds, and compare them", "config")
    experiment.add_argument("--allow-changes", action="store_true", help=_ALLOW_CHANGES)
    experiment.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="default: 1 2 3")
    experiment.add_argument("--arms", nargs="+", default=[], help="built-in arms (default: all eight, unless --arm)")
    experiment.add_argument(
        "--arm", nargs="+", action="append", default=[], metavar=("NAME", "key=value"), help="an arm of your own"
    )

    plan = command("plan", "predict a config's memory and time on some GPUs, or measure them here", "config")
    plan.add_argument("--gpus", type=int, help="on all the nodes together")
    plan.add_argument("--gpus-per-node", type=int, default=8)
    plan.add_argument("--mps", action="store_true", help="predict for GPUs on which CUDA MPS runs")
    plan.add_argument("--measure", action="store_true", help="time the best plans on this machine, with random weights")
    plan.add_argument("--candidates", type=int, default=4, help="how many plans to time (default: 4)")
    plan.add_argument("--card", default="h100", help="such as a100, h200 or rtx4090, or GIB,TB/S,TFLOP/S of another")
    plan.add_argument("--rows", type=int, default=113_000, help="that `distill` is to answer (default: the paper's)")

    doctor = command("doctor", "check this machine's kernels, attention and engine")
    doctor.add_argument("--engine", choices=["auto", "vllm", "torch"], default="auto")

    data = command("data", "look at problem files").add_subparsers(required=True, metavar="COMMAND")
    show = data.add_parser("show", help="print each problem as it is read; counts go to stderr")
    show.add_argument("words", nargs="+", metavar="FILE", help="or a setting, as in data.answer=gold")
    command("grade", "grade responses as the trainer would", "file")
    return parser


def _listing(key: str, words: Sequence[str]) -> Settings:
    """The words that are not settings become this key's list."""
    settings = [word for word in words if re.match(r"\w+\.[\w.]+=", word)]
    rest = [word for word in words if word not in settings]
    return parse_overrides(settings) | ({key: rest} if rest else {})


def _run(a: Namespace) -> None:
    try:
        values = read_values(a.config, a.words) if "config" in a else {}
        flags = {f"run.{flag}": True for flag in ("allow_lr_change", "allow_changes") if vars(a).get(flag)}
        values |= flags
        config = build_config(values)
    except InputError:
        if a.command in ("train", "sft") and under_torchrun():
            from tango_fast.runtime.cluster import cluster_job

            with cluster_job(RunConfig()):  # The other nodes may have a sound config, and would wait for this one.
                raise
        raise
    with fast_imports():
        command = _command(a, values, config)
    command()


def _command(a: Namespace, values: Settings, config: Config) -> Callable[[], None]:
    """Each imports only what it needs."""
    match a.command:
        case "data" | "grade":
            from tango_fast.commands.inspection import print_grades, print_problems

            if a.command == "data":
                return partial(print_problems, build_config(_listing("data.train", a.words)))
            return partial(print_grades, a.file, build_config(parse_overrides(a.words)))
        case "distill":
            from tango_fast.commands.distill import distill

            return partial(distill, config)
        case "demo" | "experiment" | "report":
            from tango_fast.commands import demo, experiment
            from tango_fast.reporting.report import report

            return {
                "demo": lambda: demo.demo(a.out, a.seed, a.words),
                "experiment": lambda: experiment.experiment(values, a.seeds, a.arms, a.arm),
                "report": lambda: print(report(a.runs, a.out, a.align)),
            }[a.command]
    from tango_fast.checkpoint.export import export
    from tango_fast.commands import audit, doctor, evaluate, plan
    from tango_fast.commands import verify as ask
    from tango_fast.commands.startup import launch as start
    from tango_fast.commands.startup import trained

    def models() -> Config:
        scores = a.command in ("eval", "audit")
        return trained.config_for(a.models, _listing("eval.benchmarks", a.words) if scores else a.words, scores)

    return {
        "train": lambda: start.train(config),
        "sft": lambda: start.sft(config),
        "eval": lambda: evaluate.print_scores(models(), a.out, a.json),
        "audit": lambda: audit.print_audit(models(), a.problems, a.continuations, a.out, a.json),
        "verify": lambda: ask.print_reviews(models(), (a.question, a.solution), a.file, a.votes, a.json),
        "solve": lambda: ask.print_choices(models(), a.question, a.file, a.samples, a.votes, a.json),
        "export": lambda: export(a.folder, a.role, a.out, a.step, a.merge, a.model, a.dtype, a.trust_remote_code),
        "plan": lambda: plan.plan(
            values,
            plan.Target(a.gpus, a.gpus_per_node, a.card, a.mps),
            a.rows,
            a.candidates if a.measure else None,
            a.json,
        ),
        "doctor": lambda: doctor.doctor(EngineConfig(a.engine), a.json),
    }[a.command]


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse leaves over the words that follow a flag
    if rest and ("words" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.words = [*arguments.words, *rest]
    return arguments


def _reader_has_left() -> bool:
    """Of standard output, as with `| head`."""
    output = select.poll()
    output.register(1, select.POLLERR)
    return bool(output.poll(0))


def _leave(message: str, status: int) -> NoReturn:
    with suppress(OSError):  # the terminal may be gone
        print(message + "\n", end="", file=sys.stderr)  # One write keeps the ranks' lines apart.
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> None:
    configure_logging()
    try:
        with handling_signals(signal.SIGTERM, signal.SIGHUP, exits=True):
            _run(_parse(argv))
    except (InputError, RunError) as error:
        _leave(error_line(error), exit_status(error))
    except Stopped as stop:
        _leave(stop.args[1], 128 + stop.args[0])
    except OSError as error:
        if not (isinstance(error, BrokenPipeError) and _reader_has_left()):
            _leave(error_line(error_for(error)), 1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except KeyboardInterrupt:
        _leave("interrupted", 130)
