"""Rank policies in a world model, and check whether that model can."""
