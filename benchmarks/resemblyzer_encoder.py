"""Resemblyzer's pretrained encoder as an extractor, with every vector kept on disk under a digest of its samples.

pip install torch==2.13.0 resemblyzer==0.1.4 "setuptools<80"
"""

import hashlib
import sqlite3
import threading
import warnings
from pathlib import Path

import numpy as np
import torch

with warnings.catch_warnings(action="ignore"):
    from resemblyzer import VoiceEncoder, preprocess_wav


class Resemblyzer:
    """The encoder may be called from several threads, which is twice as fast as using PyTorch's threads."""

    def __init__(self, cache: Path) -> None:
        torch.set_num_threads(1)
        self.encoder, self.lock = VoiceEncoder("cpu", verbose=False), threading.Lock()
        self.known = sqlite3.connect(cache, timeout=60, isolation_level=None, check_same_thread=False)
        self.known.execute("PRAGMA synchronous = OFF")
        self.known.execute("CREATE TABLE IF NOT EXISTS vectors (digest BLOB PRIMARY KEY, vector BLOB)")

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        digest = hashlib.sha256(samples).digest()
        with self.lock:
            found = self.known.execute("SELECT vector FROM vectors WHERE digest = ?", [digest]).fetchone()
        if found:
            return np.frombuffer(found[0], np.float32)
        trimmed = preprocess_wav(samples)
        vector = self.encoder.embed_utterance(trimmed if len(trimmed) else samples)
        with self.lock:
            self.known.execute("INSERT OR IGNORE INTO vectors VALUES (?, ?)", [digest, vector.tobytes()])
        return vector
