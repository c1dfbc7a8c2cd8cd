"""Tasks: prompts and graders. Each subclasses `base.Task`, and is listed in `registry.TASKS`."""
