"""Episodes on disk and on the Hub: the rollout format, and other frameworks' logs read into it."""
