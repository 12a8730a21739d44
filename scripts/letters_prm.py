"""Trains a small PRM for the hard last-letter task with plain transformers, on step labels from the task's own rule.

Run: python scripts/letters_prm.py runs/letters_prm
"""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification

from tango_fast.data import letters
from tango_fast.model.synthetic import random_model, tiny_tokenizer
from tango_fast.text.parsing import parse_solution

TASK = letters.TASKS["builtin:letters_hard"]
STEPS, BATCH, LR = TASK.warm_start  # The generative verifier is warm-started with the same settings.
IGNORED = -100


def main(folder: str) -> None:
    tokenizer = tiny_tokenizer()
    model = AutoModelForTokenClassification.from_config(random_model("llama", 0, tokenizer).config)
    optimizer = torch.optim.AdamW(model.parameters(), LR, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, STEPS, pct_start=0.1, cycle_momentum=False)

    def encode(example: letters.Demonstration) -> torch.Tensor:
        """Return a [tokens, 2] tensor of ids and labels. Only the last token of each step has a label."""
        pairs = [(token, IGNORED) for token in tokenizer.encode(f"{example.problem.question}\n\n")]
        for step, label in zip(parse_solution(example.solution, "tags").step_texts, example.labels, strict=True):
            *tokens, last = tokenizer.encode(f"{step}\n", add_special_tokens=False)
            pairs += [*((token, IGNORED) for token in tokens), (last, int(label))]
        return torch.tensor(pairs)

    examples = list(map(encode, TASK.demonstrations("sft", STEPS * BATCH)))
    for start in range(0, len(examples), BATCH):
        ids, labels = pad_sequence(examples[start : start + BATCH], batch_first=True, padding_value=IGNORED).unbind(-1)
        loss = model(ids.clamp(min=0), labels=labels.contiguous()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(f"The last batch's loss is {loss.item():.3f}.")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1])
