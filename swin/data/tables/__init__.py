"""Reads CSV, JSON and Parquet files into columns."""
