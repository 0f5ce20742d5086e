"""The autotuner: `search` proposes plans, `trial` checks and times them, and `saved` keeps the winners."""
