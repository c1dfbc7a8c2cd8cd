"""The language model and its tokenizer. Only this package imports transformers."""
