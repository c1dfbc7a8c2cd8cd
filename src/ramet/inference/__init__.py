"""Generation engines. Each is a `base.Generator`, and `build.py` picks one by name."""
