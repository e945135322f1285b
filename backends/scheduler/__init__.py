"""Scheduling and cache management. It runs in the leader worker, on integers, without torch.

A request passes from `pending_queue` to `scheduler`, which asks `fair_queue` whose turn it is, and gets its
blocks from `kv_cache_manager`. That adds `window_cache` for sliding-window layers and `state_cache` for
recurrent ones, which keep what `hit_points` expects to be reused. Each has a `block_pool`, with the reference
counts, the prefix cache and eviction.
"""
