"""The kernels: their trials at start-up, and how they run on a mesh."""
