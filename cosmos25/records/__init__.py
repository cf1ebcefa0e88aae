"""The JSON files of a run and of its weights, as typed records. Each has one loader, which upgrades older files."""
