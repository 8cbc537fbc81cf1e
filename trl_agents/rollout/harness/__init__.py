"""Runs the agent of a `Harness`: the server that it calls, its thread or process, and its calls as an episode."""
