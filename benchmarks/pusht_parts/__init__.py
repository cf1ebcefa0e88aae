"""The world, the policies and the VAE of benchmarks/pusht.py."""
