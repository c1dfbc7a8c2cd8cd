"""The training run. Start at `loop.py`; `build.py` makes the parts that it drives."""
