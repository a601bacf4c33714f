"""Takes one case and one config through the stages, and decides the outcome."""
