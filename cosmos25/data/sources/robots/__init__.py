"""Robot datasets: episodes with several cameras, and a row of numbers for each frame."""
