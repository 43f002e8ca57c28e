"""Computing a graph in overlapping tiles, with the answer that it gives whole."""
