"""The HTTP API, which runs in the API process. It is given a model registry and never reads the config."""
