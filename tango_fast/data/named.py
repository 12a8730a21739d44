"""The data sets that can be given by name, with their Hub ids, their columns and how their answers are checked."""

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

_BOARDGAME_ANSWERS = {"proved": "True", "disproved": "False", "unknown": "Uncertain", "": ""}


@dataclass(frozen=True)
class HubDataset:
    """A data set that can be given by name, such as `gsm8k`, or as a local copy, such as `gsm8k:FILE`."""

    hub_id: str  # Without an @SPLIT, training reads the train split and evaluation reads the test split.
    # The question's column comes first, then the answer's ("" for none), then other required ones. "a|b" means either.
    columns: tuple[str, ...]
    check: Check = "math"
    keep: tuple[str, ...] = ()  # This is a column, followed by the values whose rows are kept.
    file: str = ""  # This names the file in the Hub repository, if `datasets` cannot tell which one is meant.
    reformat: Callable[[Problem, Cells], Problem] = lambda problem, row: problem

    def locate(self, name: str, location: str, split: str) -> str:
        """Return the source to read, with its split. That is `location` if it is given, and else the Hub's copy."""
        return with_split(location or self._hub_source(name), split)

    def rows(self, name: str, source: str, bad_rows: BadRows) -> Rows:
        """Yield the rows of the source, and add those that lack a required column to `bad_rows` instead."""
        for number, row in read_rows(source, self._has_columns, bad_rows):
            if row and not self._has_columns(row):
                bad_rows.add(number, f"{source}, row {number} has the columns {list(row)}: {name} needs {self.schema}")
            else:
                yield number, row

    def layout(self, row: Cells) -> Layout:
        """Return the row's layout. Where a column has alternative names, the first one that the row has is used."""
        question, answer = (next((name for name in names.split("|") if name in row), "") for names in self.columns[:2])
        return Layout(question, answer)

    @property
    def schema(self) -> str:
        """The required columns as text for a message, such as "question, answer or final_answer"."""
        return ", ".join(filter(None, self.columns)).replace("|", " or ")

    def _has_columns(self, columns: Collection[str]) -> bool:
        return all(set(names.split("|")) & set(columns) for names in self.columns if names)

    def _hub_source(self, name: str) -> str:
        """Return the Hub id. If only one file of the repository is needed, download it and return its path."""
        from huggingface_hub import hf_hub_download

        try:
            download = partial(hf_hub_download, self.hub_id, self.file, repo_type="dataset")
            return fetch_from_hub(self.hub_id, download) if self.file else self.hub_id
        except Exception as error:  # The Hub's client raises many kinds of exception.
            raise InputError(f"{self.hub_id} did not load ({first_line(error)}): give a copy as {name}:FILE") from None


def _format_boardgameqa(problem: Problem, row: Cells) -> Problem:
    """Turn a row of the BoardgameQA benchmark into a question with a short answer."""
    answer = _BOARDGAME_ANSWERS.get(problem.answer.lower())
    if answer is None:
        raise RowError(f"boardgameqa has the label {problem.answer!r}: it needs proved, disproved or unknown")
    return replace(problem, question=f"{problem.question}\n\nAnswer True, False or Uncertain.", answer=answer)


def _format_cruxeval(problem: Problem, row: Cells) -> Problem:
    """Turn a row of the CRUXEval benchmark into a question whose answer is the code's output."""
    question = f"{problem.question}\n\nAnswer with a Python literal."
    return replace(problem, question=question, answer=str(row["output"] or ""))


def _format_strategyqa(problem: Problem, row: Cells) -> Problem:
    """Put a StrategyQA row's facts before its question, and ask for True or False."""
    facts = "\n".join(map(str, row["facts"])) if isinstance(row["facts"], list) else row["facts"]
    question = f"{facts}\n\n{problem.question}\n\nAnswer True or False."
    return replace(problem, question=question, answer=problem.answer.capitalize())


def _format_tablebench(problem: Problem, row: Cells) -> Problem:
    """Add the expected form of the answer to a TableBench question."""
    request = "Answer with a number or a name; put commas between several."
    return replace(problem, question=f"{problem.question}\n\n{request}")


NAMED_DATASETS = {
    "eurus2_rl": HubDataset(
        "PRIME-RL/Eurus-2-RL-Data@train", ("prompt", "reward_model", "ability"), keep=("ability", "math")
    ),
    "eurus2_sft": HubDataset("PRIME-RL/Eurus-2-SFT-Data@train", ("conversations", "", "task"), keep=("task", "Math")),
    "gsm8k": HubDataset("openai/gsm8k:main", ("question", "answer")),
    "math500": HubDataset("HuggingFaceH4/MATH-500", ("problem", "answer")),
    "aime2024": HubDataset("Maxwell-Jia/AIME_2024@train", ("problem", "answer")),
    "aime2025": HubDataset("yentinglin/aime_2025@train", ("problem", "answer")),
    "amc2023": HubDataset("math-ai/amc23", ("question", "answer")),
    "olympiadbench": HubDataset("knoveleng/OlympiadBench@train", ("question", "answer|final_answer")),
    "boardgameqa": HubDataset("tasksource/Boardgame-QA", ("example", "label"), "truth", reformat=_format_boardgameqa),
    "cruxeval": HubDataset("cruxeval-org/cruxeval", ("code", "output", "input"), "literal", reformat=_format_cruxeval),
    "strategyqa": HubDataset(
        "voidful/StrategyQA",
        ("question", "answer", "facts"),
        "truth",
        file="strategyqa_train.json",
        reformat=_format_strategyqa,
    ),
    "tablebench": HubDataset(
        "Multilingual-Multimodal-NLP/TableBench",
        ("question", "answer", "table", "qtype"),
        "table",
        keep=("qtype", "NumericalReasoning", "FactChecking"),
        file="TableBench.jsonl",
        reformat=_format_tablebench,
    ),
    "processbench": HubDataset(
        "Qwen/ProcessBench@gsm8k+math+olympiadbench+omnimath", ("problem", "", "steps", "label")
    ),
}
