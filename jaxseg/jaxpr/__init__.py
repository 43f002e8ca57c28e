"""Reading any JAX function, from its jaxpr, as the `ops` that keep it split and tileable."""
