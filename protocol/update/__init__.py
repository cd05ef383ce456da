"""Codecs, reduction and the outer step. Needs only torch and numpy."""
