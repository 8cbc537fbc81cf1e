"""Logged chats. Each format has a module, `shapes` detects the format, and `steps` turns a chat into an episode."""
