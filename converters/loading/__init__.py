"""Reading checkpoint files and finding the weights in them, without running their code."""
