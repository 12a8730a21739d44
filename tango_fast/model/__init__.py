"""Hugging Face decoders, as both the trainer and the torch engine use them."""
