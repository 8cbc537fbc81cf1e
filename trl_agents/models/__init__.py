"""Utilities for causal language models: loading, prefix trees, scoring and sampling."""
