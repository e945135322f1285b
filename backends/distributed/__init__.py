"""Communication between the workers of a replica, and the checks that it is intact. Runs in the workers."""
