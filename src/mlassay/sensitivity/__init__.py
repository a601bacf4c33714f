"""What quantizing to int8 costs a model, and which of its nodes are to blame."""
