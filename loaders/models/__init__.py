"""A model as data: what its config.json says, and what the settings make of that."""
