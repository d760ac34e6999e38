"""Finds pictures in folders, tables of paths and IDX files, and decodes them."""
