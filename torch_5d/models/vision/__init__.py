"""Models that take images and videos beside their text."""
