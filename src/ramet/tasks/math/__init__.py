"""Problems whose answer is a mathematical expression."""
