"""Logged chats. Each maker's shape has a module, `shapes` picks among them, and `steps` makes an episode of a chat."""
