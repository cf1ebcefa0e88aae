"""The model's facts: where its weights are, its encoders, its released configs, and the miniature."""
