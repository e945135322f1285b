"""Constraints on an output's text: grammars (through llguidance), banned strings, and reasoning budgets.

The leader worker enforces them. The API process uses only `grammars`, `json_schema` and `grammar_check`.
"""
