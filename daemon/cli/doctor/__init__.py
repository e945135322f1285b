"""`gpuloom doctor`: checks whether this machine can serve the config. `checks.py` runs the checks in order.

Anything that can hang, such as a driver, a disk or a DNS lookup, runs in a child process with a deadline.
"""
