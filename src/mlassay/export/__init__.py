"""Making cases. Running an existing case never imports this package."""
