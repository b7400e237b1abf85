"""The mathematics of the two papers, one file each. Every entry point of a method runs its file."""
