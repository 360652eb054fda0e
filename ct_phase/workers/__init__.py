"""Worker processes that isolate crashes, on the local machine or on a Dask cluster."""
