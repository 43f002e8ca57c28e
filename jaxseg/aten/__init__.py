"""PyTorch's ops as a stored graph, and the interpreter that lowers them to jaxseg's `ops`."""
