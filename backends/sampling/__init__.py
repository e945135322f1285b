"""Turns logits into tokens and logprobs, in the leader worker.

Start at `sampler`. It applies `logits_processors`, then `warpers`, and then the sampling kernel.
"""
