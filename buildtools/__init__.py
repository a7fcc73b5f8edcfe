"""How the package is built. None of this is installed."""
