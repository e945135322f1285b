"""Starting a child process, and exchanging messages with it. Both ends import this."""
