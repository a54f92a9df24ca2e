//! What the table looks like, whether the settings fit it, and the SQL that follows from both.

mod adopt;
mod fit;
mod holes;
mod identity;
mod optional;
mod position;
mod shape;

pub use self::{
    adopt::{Step, apply_step, missing_steps, until_locks_are_free},
    holes::{Care, Sql},
    optional::OptionalIndex,
    shape::{Column, Shape, read_columns},
};
