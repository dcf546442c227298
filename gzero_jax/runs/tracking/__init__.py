"""What follows a run without changing it: its status file, TensorBoard, and Weights & Biases."""
