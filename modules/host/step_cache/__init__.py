"""Skips a model's deep blocks on steps where their result can be forecast from earlier ones."""
