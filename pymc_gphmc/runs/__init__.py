"""The record of a simulator's calls: in memory, in a store, and in users' tables."""
