"""From responses to rewards, by a task's grader or a user's functions. No torch is imported."""
