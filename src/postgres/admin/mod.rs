//! What the commands and the housekeeping do to the table. None of it is on a row's way to the broker.

pub mod checks;
pub mod grants;
pub mod migrate;
mod pause;
pub mod rows;
pub mod survey;
mod upkeep;
