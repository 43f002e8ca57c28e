"""A jaxpr with open sizes as JSON: `write` makes it, and `replay` runs it at one size."""
