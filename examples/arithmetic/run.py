"""Trains SmolLM2-135M as both generator and verifier on a CPU, by running `sft`, `train` and `eval`.

Run: python examples/arithmetic/run.py [--out FOLDER] [--controls] [key=value ...]

If it is stopped, the same command resumes it.
"""

import json
import runpy
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each role is first fine-tuned on this file, for this many steps.
SFT = {"generator": ("solutions.jsonl", 60), "verifier": ("verifications.jsonl", 70)}
VERIFIER_STEPS = 12  # The schedule in config.toml trains the verifier for this many steps.
GRPO_TRIAL_STEPS = 4  # The GRPO control runs this many steps first, to find its FLOPs per step.


class Example:
    """A folder with the task's config and data, in which `tango-fast` commands are run."""

    def __init__(self, folder: Path, overrides: list[str]) -> None:
        self.folder = folder
        self.overrides = overrides
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("config.toml", "task.py"):
            shutil.copy(Path(__file__).with_name(name), folder)
        runpy.run_path(str(folder / "task.py"))["write_files"](folder)

    def run_command(self, *words: str) -> None:
        """Run `tango-fast` with these arguments and the user's overrides, and exit if it fails."""
        print("$ tango-fast", *words, *self.overrides, flush=True)
        finished = subprocess.run([sys.executable, "-m", "tango_fast", *words, *self.overrides], cwd=self.folder)
        if finished.returncode:
            sys.exit(finished.returncode)

    def fine_tune(self, role: str, model: str) -> None:
        examples, steps = SFT[role]
        recipe = [f"{role}.model={model}", f"{role}.lr=2e-4", "sft.batch=8", f"run.steps={steps}"]
        recipe += [f"sft.role={role}", f"data.train={examples}", f"run.dir=sft-{role}"]
        self.run_command("sft", "config.toml", *recipe)

    def train(self, name: str, *settings: str) -> None:
        self.run_command("train", "config.toml", f"run.dir={name}", *settings)

    def train_grpo(self, flops: float) -> None:
        """Train without a verifier, for as many steps as it takes to spend these FLOPs."""
        if not (self.folder / "grpo/generator").exists():
            self.train("grpo", "verifier.enabled=false", f"run.steps={GRPO_TRIAL_STEPS}")
        steps = round(flops / (sum(self.read_flops("grpo")[:GRPO_TRIAL_STEPS]) / GRPO_TRIAL_STEPS))
        self.train("grpo", "verifier.enabled=false", f"run.steps={max(steps, GRPO_TRIAL_STEPS)}")

    def read_flops(self, name: str) -> list[float]:
        """Return the FLOPs of each step of a run, for training and sampling together."""
        rows = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return [row["flops"] + row["sampling_flops"] for row in rows]

    def evaluate(self, name: str, models: str, with_verifier: bool = True) -> str:
        """Evaluate the models of a run or config on held-out data, unless that is done, and return a table row."""
        out = self.folder / "scores" / name
        if not (out / "summary.json").exists():
            benchmarks = ["held_out.jsonl", *(["processbench:held_out_steps.jsonl"] if with_verifier else [])]
            self.run_command("eval", models, *benchmarks, "engine.kind=torch", "--out", f"scores/{name}")
        results = json.loads((out / "summary.json").read_text())["benchmarks"]
        scores = [results["held_out"]["figures"]["pass@1"]]
        if with_verifier:
            scores.append(results["processbench"]["figures"]["step_f1"])
        return f"{name:12}" + "".join(f"{value:8.2f} ({low:.2f} to {high:.2f})" for value, low, high in scores)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/arithmetic"))
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name, or a folder's absolute path")
    parser.add_argument("--controls", action="store_true", help="also run shuffled labels, and GRPO at equal FLOPs")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="overrides for every command")
    arguments = parser.parse_args()

    example = Example(arguments.out, arguments.overrides)
    for role in SFT:
        example.fine_tune(role, arguments.model)
    table = [example.evaluate("start", "config.toml")]
    example.train("tango")
    table.append(example.evaluate("tango", "tango"))
    if arguments.controls:
        control = ["algorithm.shuffle_labels=true", "generator.frozen=true", f"run.steps={VERIFIER_STEPS}"]
        example.train("shuffled", *control)
        table.append(example.evaluate("shuffled", "shuffled"))
        example.train_grpo(sum(example.read_flops("tango")))
        table.append(example.evaluate("grpo", "grpo", with_verifier=False))
    print(f"\n{'':16}{'greedy accuracy':23}verifier's step F1", *table, sep="\n")
