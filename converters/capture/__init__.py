"""Turning a PyTorch module into a stored graph, with `torch.export`.

A "capture" is one export of the module at one input size. The sizes stay symbolic, so its graph
holds at every size that meets its guards. `build_model` is the entry point. It calls `export` for
the first capture, and `branches` for those of the other code paths. `to_json` turns each exported
program into a stored graph.
"""
