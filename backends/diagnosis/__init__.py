"""The checks of `gpuloom doctor` that need torch. Each runs in a process of its own."""
