"""From a config to a running trainer or inference service."""
