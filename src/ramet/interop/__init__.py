"""Adapters for the forms of other tools: TRL's and verl's rewards, environments and rows."""
