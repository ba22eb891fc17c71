"""Replays a whole call of a model from a recording, with none of the Python between and around its blocks."""
