"""Pure functions on `(batch, *spatial, channels)` arrays, exact and halo-only on any mesh."""
