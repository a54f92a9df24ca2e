//! Connections, and how statements travel over them.

mod address;
mod errors;
mod fields;
mod listen;
mod options;
mod pool;
mod session;
mod statement;

pub use self::{
    address::{Address, NOT_PRIMARY, SERVER},
    errors::{LOCK_TIMEOUT, code_of, is_about_the_statement, is_data_error},
    fields::Fields,
    listen::{Notice, Wakeups, Wanted, listen, probe_wakeups},
    pool::Pool,
    session::Session,
    statement::{Literal, Statement, fill, quoted, render},
};
