"""A file in, pixels out: decoding, colour and framing."""
