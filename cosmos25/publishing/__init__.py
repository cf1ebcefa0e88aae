"""Model cards, and pushing weights to the Hub."""
