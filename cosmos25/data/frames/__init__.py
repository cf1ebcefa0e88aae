"""A file in, pixels out: decoding, color and framing."""
