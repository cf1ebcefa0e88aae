"""What the package does for the two trainers. `seam` is the way in."""
