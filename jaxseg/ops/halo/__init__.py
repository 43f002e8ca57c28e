"""How a convolution or a pool gets the rows beyond its device's shard."""
