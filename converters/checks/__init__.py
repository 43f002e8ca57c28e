"""Comparing a converted model with the PyTorch module that it came from."""
