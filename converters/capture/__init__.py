"""Turning a PyTorch module into a stored graph, with `torch.export`."""
