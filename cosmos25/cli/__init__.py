"""What every script does before its own work: library checks, help, and the installed commands."""
