"""A run: its plan, its files, resuming, stopping, warnings and the model card."""
