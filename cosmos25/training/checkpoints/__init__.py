"""A run's files: the output folder, its checkpoints, and the record that makes a resumed run the same run."""
