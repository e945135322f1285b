"""Tool calls: offering tools to a model, holding it to them, and reading its calls."""
