"""A dedicated embedding model, in a worker of its own."""
