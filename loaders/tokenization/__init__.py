"""Tokenizers, chat templates and incremental detokenization, mostly for the API process."""
