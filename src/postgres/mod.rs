//! All of the SQL: reading, marking, leasing, listening, pruning, migrating and inspecting.
//!
//! Statements are built from a description of the table, so an adopted table and the built-in one
//! take the same path. Each is one round trip and one implicit transaction: nothing stays open
//! while the relay waits, and nothing depends on which server connection a pooler picks.

mod adopt;
mod checks;
mod failed;
mod fit;
mod lease;
mod listen;
mod migrate;
mod options;
mod read;
mod replay;
mod session;
mod shape;
mod statement;
mod store;
mod survey;
mod upkeep;
mod write;

pub use self::{
    adopt::{Step, apply_step, missing_steps},
    checks::{Health, health},
    failed::{Correction, FailedFilter, RowReport},
    lease::Heartbeat,
    listen::{Notice, Wakeups, listen, probe_wakeups},
    migrate::{SchemaError, check_schema, migrate, migration_script},
    replay::ReplayFilter,
    session::Session,
    shape::{Column, Shape, read_columns},
    store::Store,
    survey::{FailureGroup, Survey},
};
