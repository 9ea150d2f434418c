"""The time grid of the neural countermeasure."""

RATE = 16_000
STEP = 1280  # samples, so that the network gives a score every 80 ms
STEP_SECONDS = STEP / RATE
CHUNK_STEPS = 12  # about a second, which the network takes at a time
CHUNK = CHUNK_STEPS * STEP
