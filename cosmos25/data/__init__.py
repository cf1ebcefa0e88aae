"""From videos and captions to a cache of latents and text features.

A dataset is listed as samples (`sources.layouts.read_dataset`), samples are cut into clips (`windows`), and clips are
decoded (`frames`) and encoded. `cache.builder.CacheBuilder` does all of it.
"""
