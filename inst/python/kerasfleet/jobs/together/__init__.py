"""The job of fit_together(). `program/packs.py` says what members and packs are."""
