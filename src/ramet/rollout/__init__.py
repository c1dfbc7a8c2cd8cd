"""Generation: from drawn problems to graded groups."""
