"""Names that earlier releases offered. Programs written against them use them, and nothing new does."""
