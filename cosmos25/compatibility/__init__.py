"""Names that release b888e7b offered. Programs written against it use them, and nothing new does."""
