"""Replacements for the parts of other libraries' models that cannot be captured at every size."""
