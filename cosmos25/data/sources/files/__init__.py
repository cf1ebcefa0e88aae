"""Where a dataset's files are: in a folder, on the Hub or in archives, and which one a written path means."""
