"""Speculative decoding: guess the next tokens cheaply, and check all of them in one step.

Each row draws just as it would without guesses, from its own seed and position, and a guess holds if it is
the token that was drawn. So a request gets the same text either way, whatever its samplers.
"""
