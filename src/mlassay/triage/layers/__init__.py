"""Finding the operations of a model that make its test fail. Start at `search.py`."""
