"""Uses the Hugging Face cache at once on a compute node that has no network."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

from huggingface_hub import constants, get_session

from tango_fast.errors import first_line, warn
from tango_fast.runtime.files import once_per_node

T = TypeVar("T")

_PROBE_SECONDS = 10.0


def fetch_from_hub(key: str, fetch: Callable[[], T]) -> T:
    """Return `fetch()`, which asks the Hub. It is called once on each node, and offline if the Hub does not answer.

    Where a firewall drops packets, each of the client's own requests would wait for minutes.
    """

    def online_or_from_cache() -> T:
        was_offline = constants.HF_HUB_OFFLINE
        constants.HF_HUB_OFFLINE = was_offline or not _is_reachable(constants.ENDPOINT)
        try:
            return fetch()
        except Exception as error:  # The Hub's client raises many kinds.
            if not constants.HF_HUB_OFFLINE:
                raise
            raise ConnectionError(
                f"the Hub cannot be reached from this host, and {constants.HF_HOME} has no complete copy; download "
                "it on a host that has a network, with HF_HOME on a shared file system"
            ) from error
        finally:
            constants.HF_HUB_OFFLINE = was_offline

    return once_per_node(key, online_or_from_cache)


@cache
def _is_reachable(endpoint: str) -> bool:
    try:
        get_session().head(endpoint, timeout=_PROBE_SECONDS, follow_redirects=False)
    except Exception as error:  # Its HTTP library has kinds of its own.
        warn("the Hugging Face Hub does not answer (%s), so only cached files are used", first_line(error))
        return False
    return True
