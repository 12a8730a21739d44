"""Tokenizers, prompts and parsing."""
