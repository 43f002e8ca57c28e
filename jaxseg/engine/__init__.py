"""The one engine: it traces a function, chooses a program that fits, compiles it and runs it."""
