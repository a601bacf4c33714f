"""Reading compiled AMD GPU code, whichever compiler made it."""
