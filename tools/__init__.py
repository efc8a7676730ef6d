"""What stands around the methods: the benchmark's scheduling, the paper's claims, and the makers of the docs."""
