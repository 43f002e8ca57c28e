"""Images and volumes on disk."""
