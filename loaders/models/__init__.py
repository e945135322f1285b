"""Describes a model as plain data: its spec and its tensors. The API process and the workers both use it."""
