"""From videos and captions to a cache of latents and text features. `build.build_cache` is the way in."""
