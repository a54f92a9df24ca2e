//! The relay's binary against real servers. Run these through `scripts/dev test`.

mod adopted;
mod bad_rows;
mod chaos;
mod commands;
mod delivery;
mod deployment;
mod destinations;
mod duplicates;
mod examples;
mod failover;
mod harm;
mod identity;
mod loss;
mod marks;
mod order;
mod positions;
mod presets;
mod replicas;
mod settings;
mod status_page;
mod support;
mod tls;
mod traces;
mod truth;
mod upgrade;
