"""`jaxseg.SpatialParallel`: a PyTorch module whose forward and backward passes run in JAX.

The model's Python runs on every call, on tensors that have no values, and what it does to them is
recorded. These words are used throughout the package:

- An *activation* is such a tensor. It stands for the result of a step.
- A *step* is one recorded op. It is known by its number, which is its position on the *tape*.
- A *leaf* is a step that reads an ordinary PyTorch tensor, such as the image or a weight.
- A *segment* is a tape with copies of its leaves, which runs as one program. To *cut* one is to run
  it in the middle of a call, so that an op can run in PyTorch.
- A *tap* is the model's own backward code at one step, such as a hook.
- A tensor's *history* is its place in PyTorch's autograd graph.

To follow a call, read `module`, `calls`, `recorder`, `dispatch` and `segment`, in that order.
"""
