"""The CUDA branches of an engine that spans two GPUs.

The stand-in cannot run vLLM. So the torch engine plays the first worker, and a second process plays the other.
"""

import os
from dataclasses import replace

import pytest
import torch
from support import prepared, tiny_config

from standin import kernels
from tango_fast.commands.startup.build import build_trainer
from tango_fast.engines import weight_sync
from tango_fast.engines.client import Engine, child_environment
from tango_fast.runtime.distributed import launch
from tango_fast.runtime.processes import Worker

pytestmark = pytest.mark.standin


def second_worker(parent):
    """Read each chunk of weights as the worker on the second GPU would, and reply with what it saw."""
    torch.cuda.set_device(1)
    while True:
        weights = parent.recv()(1)
        seen = {name: (tensor.device.index, tensor.float().cpu().numpy()) for name, tensor in weights}
        parent.send((os.environ["CUDA_VISIBLE_DEVICES"], seen))


def step_with_two_workers(world, job):
    """Take a step. Return its gap, the chunks that the second worker read, and the weights that it should have got."""
    weight_sync._TARGET_VALUES = 1  # A wake then fills the bucket several times.
    chunks = []
    worker = Worker(second_worker, env=child_environment(torch.device("cuda", 0), 2)) if world.rank == 0 else None
    call = Engine._call

    def call_both(engine, command, *arguments):
        if command == "load":
            worker.connection.send(*arguments)
            chunks.append(worker.connection.recv())
        call(engine, command, *arguments)

    Engine._call = call_both
    with build_trainer(world, job) as trainer, kernels.skipped():
        policy = trainer.policies["generator"]
        gather = policy.weights
        # The second rank's weights are marked, to show whose bucket the second worker reads.
        policy.weights = lambda dtype: ((name, weight * (1 + world.rank)) for name, weight in gather(dtype))
        expected = {name: 2 * weight.float().cpu().numpy() for name, weight in gather(world.compute.dtype)}
        result = trainer.step(1)
    return len(result.episodes), chunks, expected


def test_each_worker_reads_its_own_ranks_bucket_on_its_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    settings = ["run.device=cuda", "run.processes=2", "run.threads=1", "run.liger=false", "verifier.enabled=false"]
    settings += ["algorithm.problems=2", "algorithm.group_size=2", "generator.max_response_tokens=4"]
    config = tiny_config(tmp_path, *settings)
    job = prepared(config)
    estimate = replace(job.models.estimate, plan=replace(job.plan, tensor_parallel=2))
    job = replace(job, models=replace(job.models, estimate=estimate))
    episodes, chunks, expected = launch(config.run, step_with_two_workers, job)
    assert episodes == 2 and len(chunks) > 2
    assert {visible for visible, _ in chunks} == {"5,3"}
    seen = {name: found for _, chunk in chunks for name, found in chunk.items()}
    assert seen.keys() == expected.keys()
    for name, (device_index, weight) in seen.items():
        assert device_index == 1 and (weight == expected[name]).all()
