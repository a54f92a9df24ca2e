//! How to reach a server: its addresses, its password and its certificates, as they are at each connection.

pub mod broker_node;
mod conninfo;
pub mod database_target;
pub mod endpoint;
mod password;
pub mod tls;
