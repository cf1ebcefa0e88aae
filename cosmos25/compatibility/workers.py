"""What copies of the released preprocess.py import."""

from cosmos25.ranks import join_processes, on_main

__all__ = ["Team", "join_processes"]


class Team:
    on_main = staticmethod(on_main)
