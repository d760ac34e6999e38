"""Which rank holds which part of which tensor. Arithmetic only: no torch, and no workers."""
