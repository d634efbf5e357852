"""Runs steps to measure them, and puts state back."""
