"""What inference and training share: devices, precision, the budget, compiling and plans."""
