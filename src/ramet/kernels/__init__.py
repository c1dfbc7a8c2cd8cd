"""The operations that have a faster form on some device, each beside its form in plain torch."""
