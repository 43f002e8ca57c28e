"""Losses, metrics, and the scores of a validation or of a folder of outputs."""
