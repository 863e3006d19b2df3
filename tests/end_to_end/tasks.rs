//! `ballast tasks`: simulating, running, serving and wrapping.
