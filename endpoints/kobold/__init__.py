"""KoboldAI's API, as far as TabbyAPI has it."""
