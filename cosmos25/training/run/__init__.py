"""What goes on around the training loop: signals, bad steps, measurements, and saving out of turn."""
