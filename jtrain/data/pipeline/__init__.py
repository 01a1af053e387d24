"""The input pipeline, from a `Source` of examples to batches of NumPy arrays.

`buckets` chooses the lengths to pad to, `plan` decides which examples form each batch, and `batches` reads them.
`prefetch` does that ahead of time, on a thread or in `workers`. A batch depends only on the seed and the step, so a
resumed run needs no saved iterator.
"""
