"""Hugging Face's `save_pretrained` folders."""
