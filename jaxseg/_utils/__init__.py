"""Helpers that know nothing of models or images: files, signals, text and private interfaces."""
