"""Write the captions that clips lack with a video-language model, into a table that its user can correct."""
