"""What follows a run without changing it: its status file, its time left, and Weights & Biases."""
