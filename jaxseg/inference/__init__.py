"""Running a network on arrays: whole across the mesh if that fits, and otherwise in tiles."""
