"""Times faiss's flat index on an archive's points and pixels. Runs in the peers' environment."""

import sys
import time

import faiss
import numpy as np

points, centers = np.load(sys.argv[1]).values()
start_time = time.perf_counter()
index = faiss.IndexFlatL2(2)
index.add(points)
index.search(centers, 1)
print(time.perf_counter() - start_time)
