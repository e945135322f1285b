"""Changes what runs while the daemon serves. It runs in the API process.

A save, an admin call or a request for an on-demand model takes this path, which `reconciler` drives:

desired_state   which models are wanted
preparation     reads their folders (`resolve`) and plans where they go (`target`)
claims          tells whether another change is in the way
diff            decides which workers can stay, and which must restart
transition      starts, drains and stops replicas
publication     shows the outcome in the registry
"""
