"""Hessians, their products and extreme eigenpairs, and the sharpness monitor."""
