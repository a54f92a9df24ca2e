//! Finds the rows that a command names, and retries, discards, removes or replays them.

pub mod bodies;
pub mod failed;
pub mod filter;
pub mod find;
pub mod remove;
pub mod replay;
