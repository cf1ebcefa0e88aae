"""A run's files: its record, its checkpoints and its Hub repository."""
