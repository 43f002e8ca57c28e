"""`jaxseg.SpatialParallel`: a PyTorch module whose forward and backward passes run in JAX."""
