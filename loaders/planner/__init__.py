"""Decides, before anything loads, what goes on which device."""
