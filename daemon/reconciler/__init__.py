"""Changes what runs while the daemon serves. It runs in the API process.

A save, an admin call or a request for an on-demand model takes this path, which `reconciler` drives:

desired_state   which models are wanted
resolve         reads their folders
target          plans where they go
diff            decides which workers can stay, and which must restart
transition      starts, drains and stops replicas
"""
