"""A dataset in, samples out. `layouts.read_dataset` is the way in."""
