"""Reads the images of a chat, and places them in its prompt."""
