"""Quantized weights: unpacking each checkpoint format, quantizing, and loading. Runs in the workers."""
