"""nnU-Net v2's results folders."""
