"""Writes Parquet files with pandas, and joins and sorts them with DuckDB."""

import duckdb
import numpy as np
import pandas as pd
from common import SEED, WORDS, running

random = np.random.default_rng(SEED)
while running():
    for part in range(4):
        columns = {"user": random.integers(10**6, size=10**6), "word": random.choice(WORDS, 10**6)}
        pd.DataFrame(columns).assign(score=random.random(10**6)).drop_duplicates().to_parquet(f"part{part}.parquet")
    query = "select user, count(*), median(a.score) from 'part*.parquet' a join 'part0.parquet' using (user) group by 1"
    duckdb.sql(f"copy ({query} order by 3) to 'users.csv'")
