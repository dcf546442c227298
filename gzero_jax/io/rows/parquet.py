"""Rows from Parquet, as the hub serves data sets."""

import json
from collections.abc import Iterator
from typing import IO

from gzero_jax.errors import BadFile, first_line
from gzero_jax.io.rows.row import Row

MAGIC = b"PAR1"
_ROWS_AT_ONCE = 256


def from_parquet(file: IO[bytes], name: str) -> Iterator[Row]:
    import pyarrow.parquet  # It would slow `--help`.

    try:
        # The table of contents is at the end, which a pipe reaches only by reading all of it.
        table = pyarrow.parquet.ParquetFile(file if file.seekable() else pyarrow.BufferReader(file.read()))
        rows = (row for batch in table.iter_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
        for number, fields in enumerate(rows, start=1):
            # A row's other fields go on into JSON Lines, which has no dates, decimals or bytes.
            yield Row(json.loads(json.dumps(fields, default=str)), f"{name}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise BadFile(f"{name} is damaged Parquet ({first_line(error)}). Download or copy it again.") from None
