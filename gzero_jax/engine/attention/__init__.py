"""Attention on the mesh, and the choice of its kernels at start-up."""
