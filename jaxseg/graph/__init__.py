"""The graph of ops at one input shape, which the engine inspects, tiles and pads."""
