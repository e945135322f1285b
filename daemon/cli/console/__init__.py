"""What the commands share: the HTTP client, the server's address, and output to a terminal."""
