"""From requests for groups to graded rollouts: render, generate, grade and buffer."""
