"""The public functions. Each checks its arguments, chooses the op or torch's own functions, and wraps the result."""
