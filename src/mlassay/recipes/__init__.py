"""How the bundled cases are made."""
