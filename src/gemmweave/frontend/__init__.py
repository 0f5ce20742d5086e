"""The two ways to write a program, a Python function and a config file. Both give a graph."""
