"""Trains on a custom task, which takes only a file of problems and a prompt template.

Run: python examples/custom_task.py [FOLDER]

This task asks for the last letters of three animals, which the tiny built-in models can attempt.
For a real task, start from the `smoke` or `paper` config and name your own models.
"""

import itertools
import json
import sys
from pathlib import Path

import tango_fast

ANIMALS = ("zebra", "lamb", "frog", "fish", "crab", "wolf", "moth", "duck")

if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/custom_task")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "animals.jsonl").open("w") as file:
        for words in itertools.permutations(ANIMALS, 3):
            print(json.dumps({"question": " ".join(words), "answer": "".join(word[-1] for word in words)}), file=file)
    (folder / "template.txt").write_text("Last letters of: {problem} ?")

    task = {"data.train": folder / "animals.jsonl", "generator.template": folder / "template.txt"}
    run = tango_fast.train(tango_fast.load_config("tiny", task | {"run.dir": folder / "run", "run.steps": 3}))

    (choice,) = tango_fast.solve(run, ["frog fish crab"], samples=16, votes=3)
    print("answer:", choice.answer)
    steps = "".join(f"<step>{step}</step>\n" for step in ("frog ends in g", "fish ends in a", "crab ends in b"))
    solution = f"<think>\n{steps}</think>\n<answer>\\boxed{{gab}}</answer>"  # The tiny verifier knows only this format.
    (review,) = tango_fast.verify(run, [("frog fish crab", solution)], votes=45)
    print("first wrong step:", review.first_wrong_step)
