"""Samples in, a cache out. `builder.CacheBuilder` is the way in."""
