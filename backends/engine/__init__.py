"""Executes steps in a worker process: the engine loop, batch building, the model runner, and warm-up."""
