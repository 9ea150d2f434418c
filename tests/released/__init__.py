"""Files that earwitness 0.1.0 wrote, and what it computed from them. `write.py` made them all."""
