"""From files to masks: reading, the recipe, sliding windows, streaming and folder runs."""
