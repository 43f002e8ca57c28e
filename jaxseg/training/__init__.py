"""Training on whole images and volumes: the step, the loop, the data and the checkpoints."""
