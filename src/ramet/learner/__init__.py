"""The update: one learner, and the components that make it an algorithm."""
