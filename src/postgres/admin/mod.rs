//! What the commands and the housekeeping do to the table. None of it is on a row's way to the broker.

pub mod bodies;
pub mod checks;
pub mod failed;
pub mod filter;
pub mod find;
pub mod grants;
pub mod migrate;
mod pause;
pub mod remove;
pub mod replay;
pub mod survey;
mod upkeep;
