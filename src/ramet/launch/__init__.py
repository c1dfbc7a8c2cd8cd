"""Where the parts of a run live: in this process, on several ranks, or in Ray actors."""
