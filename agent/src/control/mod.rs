//! Decides who may run where, and makes it so.
