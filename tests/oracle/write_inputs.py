"""Writes the tests' Parquet inputs with pyarrow, as users' files are written."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FOLDER = Path(__file__).parents[1] / "fixtures/inputs"
ITEMS = {
    "id": ["007", "b"],
    "domain": pa.array(["sea", "hills"]).dictionary_encode(),
    "year": pa.array([1999, 2001], pa.int16()),
    "text": ['the café, by the "sea"; it\u2019s wet', "the rain\nreturns"],
}
LISTS = {
    "input_ids": [[5, 9, 20], None, None, None],
    "prompt": [None, "the", None, ""],
    "choices": [None, [" sea", " rain"], None, None],
    "answer": [float("nan"), 1.0, None, None],
    "messages": [
        None,
        None,
        [{"role": "user", "content": "the sea"}, {"role": "assistant", "content": "the rain"}],
        None,
    ],
}

FOLDER.mkdir(exist_ok=True)
for compression in ["snappy", "zstd", "gzip"]:
    pq.write_table(pa.table(ITEMS), FOLDER / f"{compression}.parquet", compression=compression, store_schema=False)
pq.write_table(pa.table(LISTS), FOLDER / "lists.parquet", compression="none", store_schema=False)
