"""A run's folder: its checkpoints and reports, and what tells whether a call may resume it."""
