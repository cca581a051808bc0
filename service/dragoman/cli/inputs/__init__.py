"""Readers for the commands' input files and streams."""
