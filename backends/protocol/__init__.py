"""The types that the API process and its workers exchange as msgpack. Nothing here imports torch."""
