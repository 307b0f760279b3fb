"""What the core needs of the operating system, of the GPU driver and of Python itself."""
