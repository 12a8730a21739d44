"""One rank's part in an engine, which under tensor parallelism spans the devices of several neighbouring ranks.

The first of those ranks, the leader, owns the engine's process and makes all its requests. Every rank of the group
gathers the weights into a bucket on its own device, and the engine's worker on that device reads them from there.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tango_fast.engines.weight_sync import Bucket, BucketHandle, read_slots
from tango_fast.errors import RunError
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.records import Completion, EngineWork, Request
from tango_fast.runtime.distributed import World


class EngineGroup(NamedTuple):
    """The ranks that share an engine, as one of them sees them."""

    bucket: Bucket  # This is the rank's own.
    handles: Sequence[BucketHandle]  # These refer to every rank's bucket, in the order of their devices.
    is_leader: bool = True
    barrier: Callable[[], object] = lambda: None

    @staticmethod
    def alone(bucket: Bucket) -> "EngineGroup":
        """Return the group of a rank that has an engine to itself."""
        return EngineGroup(bucket, [bucket.handle])

    @staticmethod
    def of(world: World, size: int, bucket: Bucket) -> "EngineGroup":
        """Divide the ranks into groups of `size` neighbours, and return this rank's. All ranks must call this."""
        if size == 1:
            return EngineGroup.alone(bucket)
        leader = world.rank - world.rank % size
        handles = world.gather(bucket.handle)[leader : leader + size]
        return EngineGroup(bucket, handles, world.rank == leader, world.make_barrier(size))


class EngineShard:
    """What every rank of a group does for its engine. `wake` and `sleep` are collectives of the group.

    A rank that is not the leader uses this class as it is, and has no process to command. `Engine` adds the process.
    """

    def __init__(self, name: str, source: ModelSource, group: EngineGroup | None) -> None:
        self._name = name
        self._group = group  # An engine that reads its weights from files has none.
        self._shapes = ModelInfo(source.config).parameters
        self.work = EngineWork()  # This is the total since the engine started.
        self.failure: RunError | None = None
        # If this callback is set, a failure calls it instead of raising, and later commands do nothing. That keeps the
        # ranks in step, so that they can save a checkpoint.
        self.on_failure: Callable[[], None] | None = None

    def wake(self, weights: Iterable[tuple[str, Tensor]], version: int = 0) -> None:
        """Load all the weights and start with empty caches. The engine then stays paused until `resume`.

        Every completion that is sampled from these weights is stamped with `version`.
        """
        assert self._group
        self._call_together("start_load")
        for slots in self._group.bucket.fill(self._validate_weights(weights)):
            self._call_together("load", partial(read_slots, self._group.handles, slots))
        torch.cuda.empty_cache()  # The gathers' memory must be free before the engine maps its KV cache.
        self._call_together("finish_load", version)

    def sleep(self) -> None:
        """Free the engine's weights and caches. No request may be in the middle of decoding."""
        self._call_together("sleep")

    def pause(self) -> None:
        """Stop decoding. Once this returns on the leader, the engine neither computes nor allocates."""
        self._call("pause")

    def resume(self, threads: int) -> None:
        """Start or continue decoding. `threads` matters only on a CPU."""

    def submit_all(self, futures: Mapping[Request, Future[Completion]]) -> None:
        """Send the requests to the engine in one message. Each future will receive its request's completion."""
        assert not futures, "only an engine's leader may send it requests"

    def wait_until_started(self) -> None:
        """Block the leader until the engine has started."""

    def close(self) -> None:
        """End the engine's process."""

    def _call(self, *command: object) -> None:
        """Send a command, and wait until the engine has carried it out."""

    def _call_together(self, *command: object) -> None:
        """Run a command that uses the memory of every rank's device, while none of the ranks does."""
        assert self._group
        self._group.barrier()
        self._call(*command)
        self._group.barrier()

    def _validate_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights, and raise unless each of the model's parameters comes once, with the right shape.

        vLLM accepts an update that leaves a weight out, and would then sample from garbage.
        """
        missing = dict(self._shapes)
        for name, tensor in weights:
            if missing.pop(name, None) != tensor.shape:
                raise RunError(f"the {self._name} has no weight {name} of shape {tuple(tensor.shape)} left to load")
            yield name, tensor
        if missing:
            raise RunError(f"the {self._name} was not sent {', '.join(missing)}")
