"""Keep the tuned forward true to a model that a user has hooked, subclassed or added to."""
