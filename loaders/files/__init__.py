"""Reads small text, YAML and JSON files, and checks names that become paths. Every process may use it."""
