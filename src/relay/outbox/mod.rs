//! Drives one outbox: what lasts of it, its spell awake, its statements, its streams and its chores.

pub mod desk;
pub mod housekeeping;
pub mod served;
pub mod shift;
mod streams;
