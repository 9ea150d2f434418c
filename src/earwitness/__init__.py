"""Verify speakers, with calibrated scores that account for short recordings and for spoofed voices.

    import earwitness as ew

    print(ew.load().compare("a.wav", "b.m4a"))

    system = ew.train("corpus/")
    print(ew.evaluate(system.score("eval.tsv", trials="trials.txt", enroll="enroll.txt")))

The public names are listed in `__init__.pyi`. A name is imported when it is first used, so that a command loads only
the libraries that it needs.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
