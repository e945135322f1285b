"""A plan in words: why each model is where it is, what is short, and which changes would make it fit."""
