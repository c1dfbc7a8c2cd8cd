"""The language model, as the engine and the learner use it."""
