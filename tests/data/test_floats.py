"""A narrow float's gold keeps its decimal text, on every route."""

import numpy as np
import pytest
import torch
from datasets import Dataset, Features, Value
from support import problems_and_notes

from tango_fast.config.schema import DataConfig
from tango_fast.data.sources import save_rows


def golds(path):
    return [problem.answer for problem in problems_and_notes(DataConfig(str(path)))[0]]


@pytest.mark.parametrize("kind", ["float32", "float16"])
@pytest.mark.parametrize(
    "nest", [lambda gold: gold, lambda gold: {"ground_truth": gold}, lambda gold: {"ground_truth": [gold]}]
)
def test_data_sets(tmp_path, kind, nest):
    columns = {"question": ["a", "b"], "reward_model": [nest(0.1), nest(2.7)]}
    rows = Dataset.from_dict(columns, Features(question=Value("string"), reward_model=nest(Value(kind))))
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "shards/train.parquet")
    in_memory = map(save_rows, (rows, rows.with_format("numpy"), rows.to_iterable_dataset()))
    for path in (tmp_path / "saved", tmp_path / "shards", tmp_path / "shards/train.parquet", *in_memory):
        assert golds(path) == ["0.1", "2.7"], path


def test_values_in_memory():
    wide = 0.10000000149011612
    values = [np.float32(0.1), np.array([0.1, 2.7], np.float32), torch.tensor(2.7), np.float64(wide), wide]
    path = save_rows({"question": "Q", "answer": value} for value in values)
    assert golds(path) == ["0.1", "0.1, 2.7", "2.7", str(wide), str(wide)]
