"""The devices: joining hosts, the mesh, sharding, and the sizes that the compiled programs get."""
