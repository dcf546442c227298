"""What runs where, and when: sequences in decode slots, and groups in packs. Host code, with no JAX."""
