"""Sizes past which input is refused at once. Each is far above what real datasets hold."""

MAX_FRAME_SIDE = 16_384
MAX_FRAME_PIXELS = 8_192 * 8_192
MAX_CAPTION_CHARACTERS = 100_000
MAX_CAPTION_FILE_BYTES = 16 * 2**20
MAX_ARRAY_FILE_BYTES = 2**30
# An archive may unpack to so many times its own size. Videos hardly shrink at all.
MAX_UNPACKED_RATIO = 100
UNPACKED_BYTES_ALWAYS_ALLOWED = 2**30
