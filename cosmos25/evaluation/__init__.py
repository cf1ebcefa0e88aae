"""Does a run learn? Held-out loss, validation videos, trackers and report.html. `monitor.Monitor` is the way in."""
