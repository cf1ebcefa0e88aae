"""Planning, encoding, the index, the report and the Hub."""
