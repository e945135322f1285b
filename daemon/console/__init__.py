"""What the commands that face a person share: safe text, and a plain client of a running daemon."""
