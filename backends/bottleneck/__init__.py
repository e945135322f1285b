"""What limits a model: workers count, the API process keeps the last seconds, and a pure function judges."""
