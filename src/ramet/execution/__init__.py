"""The user's code: how it is loaded, what it is given and where it runs."""
