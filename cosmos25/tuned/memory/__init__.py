"""Count what a step costs, and choose the fastest plan that fits."""
