"""Tests that an fp32 or fp16 reference answer keeps its decimal form, however the data is loaded."""

import numpy as np
import pytest
import torch
from datasets import Dataset, Features, Value
from support import problems_and_notes

from tango_fast.config.schema import DataConfig
from tango_fast.data.sources import save_rows


def read_answers(path):
    return [problem.answer for problem in problems_and_notes(DataConfig(str(path)))[0]]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "nest", [lambda value: value, lambda value: {"ground_truth": value}, lambda value: {"ground_truth": [value]}]
)
def test_floats_in_a_data_set_keep_their_decimal_form(tmp_path, dtype, nest):
    columns = {"question": ["a", "b"], "reward_model": [nest(0.1), nest(2.7)]}
    rows = Dataset.from_dict(columns, Features(question=Value("string"), reward_model=nest(Value(dtype))))
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "shards/train.parquet")
    in_memory = map(save_rows, (rows, rows.with_format("numpy"), rows.to_iterable_dataset()))
    for path in (tmp_path / "saved", tmp_path / "shards", tmp_path / "shards/train.parquet", *in_memory):
        assert read_answers(path) == ["0.1", "2.7"], path


def test_numpy_and_torch_values_keep_their_decimal_form():
    wide = 0.10000000149011612
    values = [np.float32(0.1), np.array([0.1, 2.7], np.float32), torch.tensor(2.7), np.float64(wide), wide]
    path = save_rows({"question": "Q", "answer": value} for value in values)
    assert read_answers(path) == ["0.1", "0.1, 2.7", "2.7", str(wide), str(wide)]
