"""Files in and out: text, videos, the Hub, and the rule on what a script may replace."""
