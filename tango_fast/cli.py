"""The command line. Heavy imports wait until a command needs them, so that mistakes are reported at once."""

import os
import re
import select
import signal
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

from tango_fast.config.load import build_config, parse_overrides, read_values
from tango_fast.config.schema import VERSION, Config, EngineConfig, RunConfig, Settings
from tango_fast.errors import (
    InputError,
    RunError,
    Stopped,
    configure_logging,
    exit_status,
    format_error_line,
    log,
    wrap_os_error,
)
from tango_fast.runtime.processes import fast_imports, has_first_rank, under_torchrun
from tango_fast.runtime.signals import handle_stop_signals
from tango_fast.runtime.status import activity, show_status

_EXAMPLES = {
    "": ["demo", "train tiny", "train --help"],
    "demo": ["demo --seed 1 --out runs/my_demo"],
    "train": ["train tiny run.steps=20", "train paper generator.model=runs/sft/generator data.train=problems.parquet"],
    "sft": ["sft sft data.train=solutions.jsonl run.dir=runs/my_sft"],
    "distill": ["distill one_gpu_distill data.train=problems.csv"],
    "eval": ["eval runs/paper math processbench", "eval runs/mine held_out.csv eval.samples=8"],
    "audit": ["audit runs/paper math500 --problems 50"],
    "verify": [
        "verify runs/paper --question 'What is 2 + 3?' --solution '2 + 3 = 6, so it is \\boxed{6}.'",
        "verify runs/paper --file solutions.jsonl --votes 5 --json",
    ],
    "solve": ["solve runs/paper --question 'What is 17 * 24?' --samples 16"],
    "report": ["report runs/paper", "report runs/paper runs/grpo --align gpu-time --out comparison.html"],
    "export": ["export runs/paper --role verifier --out models/verifier"],
    "experiment": [
        "experiment letters_cpu --seeds 1 2 3 --arms tango grpo --arm tango-slow generator.lr=5e-5 --jobs 2"
    ],
    "plan": ["plan paper --gpus 8", "plan desktop --gpus 1 --card rtx4090"],
    "doctor": ["doctor", "doctor --engine torch --json"],
    "data": ["data show problems.csv"],
    "data show": ["data show problems.csv data.question=prompt data.answer=target"],
    "grade": ["grade responses.jsonl", "grade responses.jsonl grading.reward=reward.py:score"],
}


class _Parser(ArgumentParser):
    """An argument parser that reports a mistake in one line, like any other bad input, and has examples."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=RawDescriptionHelpFormatter, **options)
        examples = _EXAMPLES[self.prog.removeprefix("tango-fast").strip()]
        self.epilog = "examples:\n" + "\n".join(f"  tango-fast {example}" for example in examples) + "\n\n"

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


_Handler = Callable[[Namespace], None]
_POSITIONAL_HELP = {
    "config": "a TOML file, or a shipped config's name, such as tiny or paper",
    "models": "a run's folder or one of its checkpoints, a model's folder or Hugging Face name, or a config",
    "file": "rows of answer and response",
}
_ALLOW_CHANGES_HELP = "resume although settings, data or functions have changed, and record the changes in run.json"


def _build_parser() -> ArgumentParser:
    parser = _Parser(prog="tango-fast", description="Train a generator and a verifier together (RL Tango).")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: _Handler | None, about: str, positional: str = "", words: str = "") -> ArgumentParser:
        """Add a subcommand. Overrides may follow its `positional` argument, and `words` is their name in the help."""
        sub = commands.add_parser(name, help=about, description=about)
        sub.set_defaults(run=run)
        if positional:
            sub.add_argument(positional, help=_POSITIONAL_HELP[positional])
        if positional or words:
            sub.add_argument("words", nargs="*", default=[], metavar=words or "key=value", help="see docs/config.md")
        return sub

    demo = command("demo", _demo, "watch two tiny models learn on a CPU, with no download", words="key=value")
    demo.add_argument("--out", type=Path, help="the run's folder (default: one under runs/); a stopped demo resumes")
    demo.add_argument("--seed", type=int, default=0)

    train = command("train", _train, "train both roles, or resume", "config")
    sft = command("sft", _sft, "fine-tune one role on examples, or resume", "config")
    for subparser in (train, sft):
        subparser.add_argument("--allow-lr-change", action="store_true", help="resume with another learning rate")
    distill = command("distill", _distill, "have a teacher solve or verify, or resume", "config")

    benchmarks = "BENCHMARK[:FILE] | key=value"
    evaluate = command("eval", _eval, "score models on benchmarks", "models", benchmarks)
    evaluate.add_argument("--out", type=Path, help="a new folder for the samples (default: one under runs/)")

    audit = command("audit", _audit, "check a verifier's step judgements against rollouts", "models", benchmarks)
    audit.add_argument("--problems", type=int, default=100, help="problems to solve, once each (default: 100)")
    audit.add_argument("--continuations", type=int, default=8, help="rollouts from each step (default: 8)")
    audit.add_argument("--out", type=Path, help="a new folder for the results (default: one under runs/)")

    verify = command("verify", _verify, "judge a solution step by step", "models")
    solve = command("solve", _solve, "sample solutions, and pick one by the verifier's votes", "models")
    for subparser in (verify, solve):
        source = subparser.add_mutually_exclusive_group(required=True)
        source.add_argument("--file", help="a file of many items, one in each row")
        source.add_argument("--question")
        subparser.add_argument("--votes", type=int, default=1, help="verifications of a solution (default: 1, greedy)")
    verify.add_argument("--solution", help="the solution, in step tags, paragraphs or lines")
    solve.add_argument("--samples", type=int, default=8, help="solutions to a question (default: 8)")

    report = command("report", _report, "write one HTML page for runs")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    report.add_argument("--align", choices=["steps", "updates", "gpu-time"], help="the x axis (default: updates)")
    report.add_argument("--out", type=Path, help="default: report.html in the first run's folder")

    export = command("export", _export, "write one role of a checkpoint as a Hugging Face folder")
    export.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    export.add_argument("--role", choices=["generator", "verifier"], default="generator")
    export.add_argument("--out", type=Path, required=True, help="a new folder")
    export.add_argument("--step", type=int, help="default: the newest complete checkpoint")
    export.add_argument("--no-merge", dest="merge", action="store_false", help="write only the LoRA adapters, for peft")
    export.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="default: the run's")
    export.add_argument("--model", help="the model that the role started from, if it has moved")
    export.add_argument("--trust-remote-code", action="store_true", help="run that model's own tokenizer code")

    experiment = command("experiment", _experiment, "train variants of a config over seeds, and compare them", "config")
    experiment.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="default: 1 2 3")
    experiment.add_argument("--arms", nargs="+", default=[], help="built-in arms (default: all eight, unless --arm)")
    experiment.add_argument(
        "--arm", nargs="+", action="append", default=[], metavar=("NAME", "key=value"), help="an arm of your own"
    )
    experiment.add_argument(
        "--jobs",
        type=int,
        help="runs to train at once on a CPU (default: 1, or as many as run.threads leaves room for)",
    )

    plan = command("plan", _plan, "predict a config's memory and time on some GPUs, or measure them here", "config")
    plan.add_argument("--gpus", type=int, help="the number of GPUs on all the nodes together")
    plan.add_argument("--gpus-per-node", type=int, default=8)
    plan.add_argument("--mps", action="store_true", help="predict for GPUs on which CUDA MPS runs")
    plan.add_argument("--measure", action="store_true", help="time the best plans on this machine, with random weights")
    plan.add_argument("--candidates", type=int, default=4, help="how many plans to time (default: 4)")
    plan.add_argument("--card", default="h100", help="such as a100, h200 or rtx4090, or GIB,TB/S,TFLOP/S of another")
    plan.add_argument("--rows", type=int, default=113_000, help="rows for `distill` to answer (default: the paper's)")

    doctor = command("doctor", _doctor, "check this machine's kernels, attention and engine")
    doctor.add_argument("--engine", choices=["auto", "vllm", "torch"], default="auto")
    doctor.add_argument(
        "--tensor-parallel",
        type=int,
        choices=range(1, 17),
        default=0,
        metavar="N",
        help="also check a vLLM engine that spans N devices (default: 2 on a machine with several GPUs)",
    )

    data = command("data", None, "look at problem files").add_subparsers(required=True, metavar="COMMAND")
    show = data.add_parser("show", help="print each problem as it is read; counts go to stderr")
    show.set_defaults(run=_show_data)
    show.add_argument("words", nargs="+", metavar="FILE", help="data files, and settings such as data.answer=target")
    command("grade", _grade, "grade responses as the trainer would", "file")
    for subparser in (train, sft, distill, experiment):
        subparser.add_argument("--allow-changes", action="store_true", help=_ALLOW_CHANGES_HELP)
    for subparser in (plan, doctor, evaluate, audit, verify, solve):
        subparser.add_argument("--json", action="store_true", help="print the results as JSON")
    return parser


def _overrides_with_list(key: str, words: Sequence[str]) -> Settings:
    """Parse the words that are settings as overrides, and give the others to `key` as a list."""
    settings = [word for word in words if re.match(r"\w+\.[\w.]+=", word)]
    rest = [word for word in words if word not in settings]
    return parse_overrides(settings) | ({key: rest} if rest else {})


def _read_settings(args: Namespace) -> Settings:
    """Return what the config file, the overrides and the flags set, once a valid config can be built from it."""
    flags = {f"run.{flag}": True for flag in ("allow_lr_change", "allow_changes") if vars(args).get(flag)}
    settings = read_values(args.config, args.words) | flags
    build_config(settings)
    return settings


def _read_training_config(args: Namespace) -> Config:
    """Read the config of a command that may run under torchrun, where an error must also reach the other nodes."""
    try:
        return build_config(_read_settings(args))
    except InputError:
        if not under_torchrun():
            raise
        from tango_fast.runtime.cluster import cluster_job

        with cluster_job(RunConfig()):  # Nodes with a valid config would wait for this one.
            raise


@contextmanager
def _importing() -> Iterator[None]:
    with activity("importing libraries"), fast_imports():
        yield


def _config_for_models(args: Namespace) -> Config:
    with _importing():
        from tango_fast.commands.startup.trained import config_for
    return config_for(args.models, args.words)


def _config_for_scoring(args: Namespace) -> Config:
    overrides = _overrides_with_list("eval.benchmarks", args.words)
    with _importing():
        from tango_fast.commands.startup.trained import config_for_scoring
    return config_for_scoring(args.models, overrides)


def _demo(args: Namespace) -> None:
    with _importing():
        from tango_fast.commands.demo import demo
    demo(args.out, args.seed, args.words)


def _train(args: Namespace) -> None:
    config = _read_training_config(args)
    with _importing():
        from tango_fast.commands.next_steps import describe_finished_training
        from tango_fast.commands.train import train
    train(config)
    if has_first_rank():
        log.info("%s", describe_finished_training(config))


def _sft(args: Namespace) -> None:
    config = _read_training_config(args)
    with _importing():
        from tango_fast.commands.next_steps import describe_finished_sft
        from tango_fast.commands.sft import sft
    sft(config)
    if has_first_rank():
        log.info("%s", describe_finished_sft(config))


def _distill(args: Namespace) -> None:
    config = build_config(_read_settings(args))
    with _importing():
        from tango_fast.commands.distill import distill
    distill(config)


def _eval(args: Namespace) -> None:
    with _importing():
        from tango_fast.commands.evaluate import print_scores
    print_scores(_config_for_scoring(args), args.out, args.json)


def _audit(args: Namespace) -> None:
    config = _config_for_scoring(args)
    with _importing():
        from tango_fast.commands.audit import print_audit
    print_audit(config, args.problems, args.continuations, args.out, args.json)


def _verify(args: Namespace) -> None:
    with _importing():
        from tango_fast.commands.verify import print_reviews
    print_reviews(_config_for_models(args), (args.question, args.solution), args.file, args.votes, args.json)


def _solve(args: Namespace) -> None:
    config = _config_for_models(args)
    with _importing():
        from tango_fast.commands.solve import print_choices
    print_choices(config, args.question, args.file, args.samples, args.votes, args.json)


def _report(args: Namespace) -> None:
    with _importing():
        from tango_fast.reporting.report import report
    with activity("writing the report"):
        page = report(args.runs, args.out, args.align)
    print(page)


def _export(args: Namespace) -> None:
    with _importing():
        from tango_fast.checkpoint.export import export
    export(args.folder, args.role, args.out, args.step, args.merge, args.model, args.dtype, args.trust_remote_code)


def _experiment(args: Namespace) -> None:
    settings = _read_settings(args)
    with _importing():
        from tango_fast.commands.experiment import experiment
    experiment(settings, args.seeds, args.arms, args.arm, args.jobs)


def _plan(args: Namespace) -> None:
    settings = _read_settings(args)
    with _importing():
        from tango_fast.commands.plan import Target, plan
    target = Target(args.gpus, args.gpus_per_node, args.card, args.mps)
    plan(settings, target, args.rows, args.candidates if args.measure else None, args.json)


def _doctor(args: Namespace) -> None:
    with _importing():
        from tango_fast.commands.doctor import doctor
    doctor(EngineConfig(args.engine, tensor_parallel=args.tensor_parallel), args.json)


def _show_data(args: Namespace) -> None:
    with _importing():
        from tango_fast.commands.data import print_problems
    print_problems(build_config(_overrides_with_list("data.train", args.words)))


def _grade(args: Namespace) -> None:
    with _importing():
        from tango_fast.commands.grade import print_grades
    print_grades(args.file, build_config(parse_overrides(args.words)))


def _parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = _build_parser()
    arguments, rest = parser.parse_known_args(argv)  # Overrides that follow a flag end up in `rest`.
    if rest and ("words" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.words = [*arguments.words, *rest]
    return arguments


def _stdout_is_closed() -> bool:
    """Return whether the reader of standard output has gone, as happens with `| head`."""
    output = select.poll()
    output.register(1, select.POLLERR)
    return bool(output.poll(0))


def _exit_with(message: str, status: int) -> NoReturn:
    with suppress(OSError):  # The terminal may be gone.
        print(message + "\n", end="", file=sys.stderr)  # One write keeps the ranks' lines apart.
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command, and turn each expected failure into one line on stderr and an exit status."""
    configure_logging()
    try:
        with handle_stop_signals(signal.SIGTERM, signal.SIGHUP, exits=True):
            args = _parse_arguments(argv)
            with show_status() if has_first_rank() else nullcontext():
                args.run(args)
    except (InputError, RunError) as error:
        _exit_with(format_error_line(error), exit_status(error))
    except Stopped as stop:
        _exit_with(stop.args[1], 128 + stop.args[0])
    except OSError as error:
        if not (isinstance(error, BrokenPipeError) and _stdout_is_closed()):
            _exit_with(format_error_line(wrap_os_error(error)), 1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes stdout at exit, which would fail again.
    except KeyboardInterrupt:
        _exit_with("interrupted", 130)
