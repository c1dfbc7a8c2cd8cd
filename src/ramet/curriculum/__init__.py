"""Which problem and which prompt family come next. No torch is imported."""
