//! All of the SQL: reading, marking, leasing, listening, pruning, migrating and inspecting.
//!
//! Statements are built from a description of the table, so an adopted table and the built-in one
//! take the same path. Each is one round trip and one implicit transaction: nothing stays open
//! while the relay waits, and nothing depends on which server connection a pooler picks.

mod admin;
mod connection;
mod inbox;
mod lease;
mod many;
mod mapping;
mod marks;
mod numbers;
mod source;
mod store;

pub use self::{
    admin::{
        checks::{Health, health},
        grants::Grantee,
        migrate::{Migrated, SchemaError, installed_version, migrate, migration_script, renaming_script},
        rows::{
            bodies::Bodies,
            failed::{Correction, FailedFilter, RowReport},
            filter::RowFilter,
            find::{FoundRow, RECENT_ROWS, Search},
            remove::Chosen,
            replay::ReplayReport,
        },
        survey::{CHEAPLY_COUNTED_ROWS, Counts, FailureGroup, LATE_SECONDS, ShutReport, Survey},
    },
    connection::{Address, Notice, Pool, Session, Wakeups, Wanted, is_about_the_statement, listen, probe_wakeups},
    inbox::QueueReport,
    many::{Glance, Oid, Schema, Tour},
    mapping::{Column, OptionalIndex, Shape, Step, apply_step, missing_steps, read_columns},
    store::Store,
};
