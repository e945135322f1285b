"""The API process's side of serving: the registry, models, replicas and their workers. No torch."""
