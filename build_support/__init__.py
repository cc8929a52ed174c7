"""The parts of setup.py. They are in the sdist, but are not installed."""
