"""implicit's ALS, a FAISS HNSW index and k-means, from the stored events: DATABASE_URL OUTPUT."""

import sys
from io import BytesIO

import faiss
import numpy as np
import polars as pl
import psycopg
import scipy.sparse as sp
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits


def main(database_url: str, output_path: str) -> None:
    csv_buffer = BytesIO()
    with psycopg.connect(database_url) as connection:
        query = "COPY (SELECT user_id, item_id FROM events) TO STDOUT (FORMAT csv, HEADER)"
        with connection.cursor().copy(query) as copy:
            csv_buffer.writelines(copy)
    events = pl.read_csv(csv_buffer.getvalue(), infer_schema=False)
    del csv_buffer
    codes = events.select(pl.all().rank("dense") - 1)
    coordinates = (codes["user_id"].to_numpy(), codes["item_id"].to_numpy())
    counts = sp.csr_matrix((np.ones(len(events), np.float32), coordinates)).log1p()
    user_ids = events["user_id"].unique().sort()
    del events, codes

    with threadpool_limits(1, "blas"):  # implicit requires this; it has its own threads
        model = AlternatingLeastSquares(128, regularization=30, alpha=5, random_state=0)
        model.fit(counts, show_progress=False)
    embeddings = model.user_factors
    faiss.normalize_L2(embeddings)
    index = faiss.IndexHNSWFlat(128, 16, faiss.METRIC_INNER_PRODUCT)
    index.add(embeddings)
    kmeans = faiss.Kmeans(128, 20, spherical=True)
    kmeans.train(embeddings)
    community_ids = kmeans.index.search(embeddings, 1)[1].ravel()
    users = user_ids.to_frame().with_columns(community_id=community_ids, embedding=embeddings)
    users.write_ipc(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
