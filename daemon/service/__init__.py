"""What the daemon tells whoever runs it: its log, its start-up messages, and its state for systemd."""
