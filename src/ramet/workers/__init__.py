"""Processes that can be killed, for work that may hang: a user's reward, symbolic mathematics."""
