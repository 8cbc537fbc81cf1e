"""What computes a policy's replies: a transformers model, vLLM or an endpoint."""
