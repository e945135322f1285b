"""Turns the config file, environment variables and flags into validated settings, in the API process.

`load.py` is the entry point. It reads each source (`tree.py`, `sources.py`), merges them, validates the
result against `schema.py` (`validation.py`), and resolves each model's settings (`models.py`).
"""
