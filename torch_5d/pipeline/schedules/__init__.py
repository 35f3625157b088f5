"""The schedules: each is a pure function that returns a table. `registry.py` names them."""
