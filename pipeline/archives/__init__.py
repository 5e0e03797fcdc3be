"""Reads files where they lie in tar, zip and Parquet files. `tree` opens any path, in an archive or not."""
