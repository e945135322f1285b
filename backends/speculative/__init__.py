"""Speculative decoding, in the leader worker: propose draft tokens cheaply, and verify them in one step.

Each position is sampled exactly as it would be without drafts, from the request's seed, and a draft token is
accepted if it equals the sampled token. So a request gets the same text either way, whatever its samplers.
"""
