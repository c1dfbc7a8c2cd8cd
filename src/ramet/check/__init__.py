"""`ramet check`: tries a run before it is paid for."""
