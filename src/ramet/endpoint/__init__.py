"""OpenAI's chat completions over HTTP. It turns requests into calls, and knows of no model."""
