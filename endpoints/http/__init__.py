"""Protocol-independent HTTP code for the API process: keys, bodies, limits, CORS, events and logs."""
