"""`make check-gpu`: try cosmos25 on this machine, and write what happened into one Markdown file."""
