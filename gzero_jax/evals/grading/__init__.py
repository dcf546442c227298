"""Whether a response gives the expected answer: finding its final answer, and comparing the two."""
