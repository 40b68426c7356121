"""Input sources, compression, archives, and readers of CSV, Parquet, JSON Lines, workbooks and dataframes."""
