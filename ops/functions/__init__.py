"""The operators, one private module each. Import their functions from ``matchops``."""
