"""Finds or downloads a model's folder. Runs in the API process, apart from `download_process`."""
