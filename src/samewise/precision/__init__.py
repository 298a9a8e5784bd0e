"""Finds the fastest formats that keep a model within a tolerance. Start at `calibration.py`."""
