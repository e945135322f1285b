"""Scheduling and KV cache management. It runs in the leader worker, on integers, without torch.

A request passes from `pending_queue` to `scheduler`, which gets its blocks from `kv_cache_manager`.
`block_pool` holds the reference counts and the prefix cache, and is where a block is evicted.
"""
