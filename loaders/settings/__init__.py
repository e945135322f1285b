"""The config's sections for models, hardware and limits, as frozen pydantic models for any process.

Each field's description is also its entry in docs/configuration.md, by scripts/write_key_tables.py.
"""
