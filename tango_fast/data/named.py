"""The paper's data sets by name: where each is on the Hub, its columns, and how its answers are checked."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from tango_fast.config.schema import Check
from tango_fast.data.layouts import Layout
from tango_fast.data.rows import BadRows, Cells, RowError, Rows
from tango_fast.data.sources import read_rows
from tango_fast.data.splits import with_split
from tango_fast.errors import InputError, first_line
from tango_fast.records import Problem
from tango_fast.runtime.hub import fetch_from_hub

Recast = Callable[[Problem, Cells], Problem]

_VERDICTS = {"proved": "True", "disproved": "False", "unknown": "Uncertain", "": ""}


@dataclass(frozen=True)
class Named:
    hub: str  # Without an @, training gets its train split and evaluation its test split.
    columns: tuple[str, ...]  # the question's, the gold's, then others that it needs; "a|b" is either
    check: Check = "math"
    only: tuple[str, ...] = ()  # a column, then the values that are kept
    file: str = ""  # within the Hub's repository, where `datasets` cannot tell which is meant
    recast: Recast = lambda problem, row: problem

    def locate(self, name: str, place: str, split: str) -> str:
        """Return the source to read: a local file or folder, or else the Hub's copy, with its split."""
        return with_split(place or self._on_the_hub(name), split)

    def rows(self, name: str, source: str, bad: BadRows) -> Rows:
        for number, row in read_rows(source, lambda header: not self._lacks(header), bad):
            if row and self._lacks(row):
                expected = ", ".join(filter(None, self.columns)).replace("|", " or ")
                bad.add(number, f"{source}, row {number} has the columns {list(row)}: {name} needs {expected}")
            else:
                yield number, row

    def layout(self, row: Cells) -> Layout:
        question, gold = (next((name for name in names.split("|") if name in row), "") for names in self.columns[:2])
        return Layout(question, gold)

    def _lacks(self, columns: Collection[str]) -> bool:
        return any(names and not set(names.split("|")) & set(columns) for names in self.columns)

    def _on_the_hub(self, name: str) -> str:
        from huggingface_hub import hf_hub_download

        try:
            download = partial(hf_hub_download, self.hub, self.file, repo_type="dataset")
            return fetch_from_hub(self.hub, download) if self.file else self.hub
        except Exception as error:  # the Hub's client raises many kinds
            raise InputError(f"{self.hub} did not load ({first_line(error)}): give a copy as {name}:FILE") from None


def _boardgame(problem: Problem, row: Cells) -> Problem:
    gold = _VERDICTS.get(problem.answer.lower())
    if gold is None:
        raise RowError(f"boardgameqa has the label {problem.answer!r}: it needs proved, disproved or unknown")
    return replace(problem, question=f"{problem.question}\n\nAnswer True, False or Uncertain.", answer=gold)


def _crux(problem: Problem, row: Cells) -> Problem:
    question = f"{problem.question}\n\nAnswer with a Python literal."
    return replace(problem, question=question, answer=str(row["output"] or ""))


def _strategy(problem: Problem, row: Cells) -> Problem:
    facts = "\n".join(map(str, row["facts"])) if isinstance(row["facts"], list) else row["facts"]
    question = f"{facts}\n\n{problem.question}\n\nAnswer True or False."
    return replace(problem, question=question, answer=problem.answer.capitalize())


def _table(problem: Problem, row: Cells) -> Problem:
    request = "Answer with a number or a name; put commas between several."
    return replace(problem, question=f"{problem.question}\n\n{request}")


NAMED = {
    "eurus2_rl": Named(
        "PRIME-RL/Eurus-2-RL-Data@train", ("prompt", "reward_model", "ability"), only=("ability", "math")
    ),
    "eurus2_sft": Named("PRIME-RL/Eurus-2-SFT-Data@train", ("conversations", "", "task"), only=("task", "Math")),
    "gsm8k": Named("openai/gsm8k:main", ("question", "answer")),
    "math500": Named("HuggingFaceH4/MATH-500", ("problem", "answer")),
    "aime2024": Named("Maxwell-Jia/AIME_2024@train", ("problem", "answer")),
    "aime2025": Named("yentinglin/aime_2025@train", ("problem", "answer")),
    "amc2023": Named("math-ai/amc23", ("question", "answer")),
    "olympiadbench": Named("knoveleng/OlympiadBench@train", ("question", "answer|final_answer")),
    "boardgameqa": Named("tasksource/Boardgame-QA", ("example", "label"), "truth", recast=_boardgame),
    "cruxeval": Named("cruxeval-org/cruxeval", ("code", "output", "input"), "literal", recast=_crux),
    "strategyqa": Named(
        "voidful/StrategyQA", ("question", "answer", "facts"), "truth", file="strategyqa_train.json", recast=_strategy
    ),
    "tablebench": Named(
        "Multilingual-Multimodal-NLP/TableBench",
        ("question", "answer", "table", "qtype"),
        "table",
        only=("qtype", "NumericalReasoning", "FactChecking"),
        file="TableBench.jsonl",
        recast=_table,
    ),
    "processbench": Named("Qwen/ProcessBench@gsm8k+math+olympiadbench+omnimath", ("problem", "", "steps", "label")),
}
