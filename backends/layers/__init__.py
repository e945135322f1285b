"""The layers and forward pass of one model shard, and the loading of its weights. Runs in the workers."""
