//! Connections, and how statements travel over them.

mod fields;
mod listen;
mod options;
mod session;
mod statement;

pub use self::{
    fields::Fields,
    listen::{Notice, Wakeups, listen, probe_wakeups},
    session::{Address, LOCK_TIMEOUT, NOT_PRIMARY, SERVER, Session, code_of, is_data_error},
    statement::{Literal, Statement, fill, quoted, render},
};
