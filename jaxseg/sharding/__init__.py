"""Meshes, annotations, uneven sizes and halo exchange."""
