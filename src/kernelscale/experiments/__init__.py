"""What only the book and the benchmarks call: trials of our own methods, and their published results."""
