"""What the operators share: registration with torch, derivatives, checks and the bridge to _C."""
