"""Holding a sequence to rules about its text: a grammar, banned strings, a budget for reasoning."""
