"""`tango-fast demo`: Tango on last-letter concatenation, from nothing, on a CPU."""
