"""The derivatives that no native kernel covers: forward mode, and second and later orders."""
