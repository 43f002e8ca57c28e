"""Resampling on the host, with the rounding of the library that a source used."""
