"""A model's tensors by name."""

from flax import nnx


def named_weights(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Every parameter and buffer by its dotted name, which for a converted graph is PyTorch's."""
    return {
        weight_name(path): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def weight_name(path: tuple[object, ...]) -> str:
    """The dotted name of a path in a model's state. An imported model's table adds no level."""
    return ".".join(str(part) for part in path if part != "tensors_by_name")
