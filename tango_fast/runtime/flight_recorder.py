"""Access to torch's flight recorder, which lists a rank's latest gloo and NCCL collectives."""

import faulthandler
import pickle
from pathlib import Path

import torch


def _dump_records(with_stacks: bool) -> dict[str, bytes]:
    """Return the pickled records of each backend, by its name. Only a CUDA build of torch has records for NCCL."""
    functions = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
    c10d = vars(torch._C._distributed_c10d)
    return {backend: c10d[name](True, with_stacks, False) for backend, name in functions.items() if name in c10d}


def is_in_collective() -> bool:
    """Return whether this rank has started a collective that has not finished."""
    dumps = map(pickle.loads, _dump_records(with_stacks=False).values())
    return any(not entry["retired"] for dump in dumps for entry in dump.get("entries", ()))


def write_dump(folder: Path, rank: int) -> None:
    """Write the Python stack of every thread and the flight recorder's pickled records to files in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"stacks-rank-{rank}.txt").open("w") as file:
        faulthandler.dump_traceback(file)
    for backend, records in _dump_records(with_stacks=True).items():
        (folder / f"{backend}-rank-{rank}").write_bytes(records)
