"""Countdown: reach a target with each given number used exactly once."""
