"""What a program is and what it means: types, operations, the graph and its NumPy evaluation."""
