"""Samples in, clips out: which frames of which files make each clip, and in what shape."""
