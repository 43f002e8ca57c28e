"""From folders and loaders to batches."""
