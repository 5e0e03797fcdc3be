"""Data sets in shards: WebDataset's tar files, and Parquet files in Hugging Face's layout."""
