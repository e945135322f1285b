"""Names what limits a model's throughput, and the change that would help.

These are pure functions, which run in the API process. Workers report the counters of `protocol/counters.py`,
`serving/verdict.py` turns the last seconds of those into a `Window`, and `rules.judge` gives the verdict.
"""
