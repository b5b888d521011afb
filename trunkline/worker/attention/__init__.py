"""Builds each step's attention metadata and copies it to the device."""
