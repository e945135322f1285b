"""The planner decides what goes on which device before anything loads.

It is a pure function from a PlanRequest to a Plan, and runs in the API process and in the CLI. Workers import
the plan's types and the memory constants. `planner.py` is the entry point. With `solve.py` it takes these
steps:

request       turn each model's settings into numbers, with a `budget` on each device
placement     reserve memory for the encoders, and give each other model a minimal placement, or
              one with an `offload` of weights to the host
expansion     spread those over the unused devices, first for a long context and then for speed
search        find one model's best replicas: `sharding` splits it, `memory` sizes it and `cost` rates it
cache_sizing  give the remaining memory to longer contexts and larger `pools`, then to larger KV caches
host_cache    give the host's remaining memory to evicted blocks and states
explain/      put the plan, or what keeps it from fitting, into words
"""
