"""Access to the Hugging Face Hub that quickly falls back to the local cache on a node without a network."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

from huggingface_hub import constants, get_session

from tango_fast.errors import first_line, warn
from tango_fast.runtime.files import once_per_node

T = TypeVar("T")

_PROBE_SECONDS = 10.0


def fetch_from_hub(key: str, fetch: Callable[[], T]) -> T:
    """Call `fetch`, a function that uses the Hub, once on each node for each `key`, and return its result.

    If the Hub does not answer one short probe, `fetch` runs in offline mode and uses only cached files. Otherwise,
    behind a firewall that drops packets, each request of the Hub's client would wait for minutes.
    """

    def fetch_with_fallback() -> T:
        was_offline = constants.HF_HUB_OFFLINE
        constants.HF_HUB_OFFLINE = was_offline or not _is_reachable(constants.ENDPOINT)
        try:
            return fetch()
        except Exception as error:  # The Hub's client raises many types of exception.
            if not constants.HF_HUB_OFFLINE:
                raise
            raise ConnectionError(
                f"the Hub cannot be reached from this host, and {constants.HF_HOME} has no complete copy; download "
                "it on a host that has a network, with HF_HOME on a shared file system"
            ) from error
        finally:
            constants.HF_HUB_OFFLINE = was_offline

    return once_per_node(key, fetch_with_fallback)


@cache
def _is_reachable(endpoint: str) -> bool:
    """Return whether the Hugging Face Hub answers. It is asked once in each process, with a warning if it does not."""
    try:
        get_session().head(endpoint, timeout=_PROBE_SECONDS, follow_redirects=False)
    except Exception as error:  # The client's HTTP library has its own exception types.
        warn("the Hugging Face Hub does not answer (%s), so only cached files are used", first_line(error))
        return False
    return True
