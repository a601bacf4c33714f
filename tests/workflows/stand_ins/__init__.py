"""Just enough of GitHub, on this machine, to execute the workflows."""
