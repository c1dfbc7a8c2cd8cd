"""Samplers of problems and of prompt families. `inference/sampler.py` samples tokens."""
