"""The builders: a frozen config in; plain arguments, a model, data and a backend out."""
