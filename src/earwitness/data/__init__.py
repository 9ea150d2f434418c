"""This package reads and writes corpora, trial lists, scores, embeddings and other tools' formats."""
