"""What every part of the package uses: trees, precision, checks and tracing."""
