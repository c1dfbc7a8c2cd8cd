"""A language model as a reward: what it is asked, how it is reached, and its cache."""
