"""From prompts, pictures and actions to frames. Every path there goes through `sampler.Sampler`."""
