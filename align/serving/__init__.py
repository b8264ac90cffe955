"""Interfaces to the engine: the HTTP server, batch inference on files, and the Python API."""
