"""`tango-fast export`."""

from tango_fast.checkpoint.export import export

__all__ = ["export"]
