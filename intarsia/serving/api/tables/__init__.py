"""Generation over Arrow tables, for Ray Data, Dask and Spark. It needs pyarrow, which each of those brings."""
