"""Does a model learn? The held-out loss, validation videos, scores, verdicts, trackers and pages."""
