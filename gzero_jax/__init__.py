"""G-Zero in JAX. The command line is the public interface; the modules are internal."""

__version__ = "0.1.0"
