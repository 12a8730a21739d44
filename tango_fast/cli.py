"""The command line. Heavy imports wait until a command needs them, so that mistakes are reported at once."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tango_fast import __version__
from tango_fast.config import EngineConfig
from tango_fast.config_file import build_config, load_config, parse_override
from tango_fast.errors import InputError, RunError, show_log
from tango_fast.stopping import Stopped
from tango_fast.workers import importing


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _train(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    with importing():
        from tango_fast.train import train

    train(config)


def _plan(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    with importing():
        from tango_fast.plan import plan

    plan(config, arguments.gpus, arguments.gpus_per_node, arguments.json)


def _export(arguments: argparse.Namespace) -> None:
    from tango_fast.export import export

    export(arguments.folder, arguments.role, arguments.out, arguments.step, arguments.merge, arguments.model)


def _show(arguments: argparse.Namespace) -> None:
    from tango_fast.inspection import show

    words = [*arguments.sources, *arguments.overrides]
    overrides = [word for word in words if re.match(r"data\.\w+=", word)]
    sources = [word for word in words if word not in overrides]
    show(build_config({"data.train": sources} | dict(map(parse_override, overrides))).data)


def _grade(arguments: argparse.Namespace) -> None:
    from tango_fast.inspection import grade

    grade(arguments.file, build_config(dict(map(parse_override, arguments.overrides))).grading)


def _demo(arguments: argparse.Namespace) -> None:
    from tango_fast.demo.run import run_demo

    run_demo(arguments.out, arguments.seed, arguments.overrides)


def _doctor(arguments: argparse.Namespace) -> None:
    from tango_fast.doctor import doctor

    doctor(EngineConfig(arguments.engine), arguments.json)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tango-fast", description="Train a generator and a verifier together (RL Tango).")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train from a TOML config")
    train.add_argument("config", help="a TOML file, such as configs/tiny.toml")
    train.set_defaults(run=_train)

    plan = commands.add_parser("plan", help="predict a config's memory and time on some GPUs; needs none")
    plan.add_argument("config", help="a TOML file, such as configs/paper.toml")
    plan.add_argument("--gpus", type=int, required=True, help="on all the nodes together")
    plan.add_argument("--gpus-per-node", type=int, default=8)
    plan.add_argument("--json", action="store_true", help="print one line of JSON instead")
    plan.set_defaults(run=_plan)

    demo = commands.add_parser("demo", help="watch two tiny models learn on a CPU, with no download")
    demo.add_argument("--out", type=Path, help="the run's folder (default: a new one under runs/)")
    demo.add_argument("--seed", type=int, default=0)
    demo.set_defaults(run=_demo)

    doctor = commands.add_parser("doctor", help="check this machine's kernels, attention and engine")
    doctor.add_argument("--engine", choices=["auto", "vllm", "torch"], default="auto")
    doctor.add_argument("--json", action="store_true", help="also print the results as JSON, on the last line")
    doctor.set_defaults(run=_doctor)

    export = commands.add_parser("export", help="write one role of a checkpoint as a Hugging Face folder")
    export.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    export.add_argument("--role", choices=["generator", "verifier"], default="generator")
    export.add_argument("--out", type=Path, required=True, help="a new folder")
    export.add_argument("--step", type=int, help="default: the newest whole checkpoint")
    export.add_argument("--no-merge", dest="merge", action="store_false", help="write only the LoRA adapters, for peft")
    export.add_argument("--model", help="the model that the role started from, if it has moved")
    export.set_defaults(run=_export)

    data = commands.add_parser("data", help="look at problem files").add_subparsers(required=True, metavar="COMMAND")
    show = data.add_parser("show", help="print each problem as it is read; counts go to stderr")
    show.add_argument("sources", nargs="+", metavar="FILE", help="or a setting, as in data.answer=gold")
    show.set_defaults(run=_show, overrides=[])

    grade = commands.add_parser("grade", help="grade rows of answer and response as the trainer would")
    grade.add_argument("file")
    grade.set_defaults(run=_grade)

    for command in (train, plan, demo, grade):
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in run.steps=10")
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse leaves over the overrides that follow a flag
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    show_log()
    try:
        arguments = _parse(argv)
        arguments.run(arguments)
    except (InputError, RunError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Stopped as stop:
        print(stop.args[1], file=sys.stderr)
        sys.exit(128 + stop.args[0])
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
