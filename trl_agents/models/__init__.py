"""A causal language model as the other parts need it: loading, prefix trees, scoring and sampling."""
