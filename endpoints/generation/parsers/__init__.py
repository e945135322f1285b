"""Streaming parsers for reasoning and tool calls, with a module for each tool-call format."""
