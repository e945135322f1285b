"""The part of KoboldAI's API that TabbyAPI implements. It runs in the API process."""
