"""A user's files as token ids: rows, questions, documents and pairs."""
