"""A layout in, samples out: tables, caption files and robot datasets."""
