"""Programming problems, graded by their tests in the sandbox."""
