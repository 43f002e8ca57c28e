"""Pure functions on `(batch, *spatial, channels)` arrays, exact and halo-only on any mesh.

Throughout, a "row" is a position along any spatial axis, and an "extent" is a number of rows.
"""
