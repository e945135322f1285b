"""The worker processes: their entry points, device set-up, loading and loop. Each owns one device."""
