"""From prompts to videos, through the stock pipeline."""
