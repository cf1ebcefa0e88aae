"""What the package does for the two trainers. `run.run.Run` is the way in."""
