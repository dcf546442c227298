"""Phase 2: the pool of scored questions, and the pairs that the filter keeps."""
