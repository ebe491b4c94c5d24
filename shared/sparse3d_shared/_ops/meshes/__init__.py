"""Triangle meshes to voxels with dual vertices, and back."""
