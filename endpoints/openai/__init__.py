"""OpenAI's API: chat and text completions, embeddings and the model list. It runs in the API process."""
