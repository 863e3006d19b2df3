//! Malleable tasks, under both MPIs.
