//! The long chaos run. See `scripts/dev chaos --help`.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/relay/support/mod.rs"]
mod support;

use clap::Parser;
use support::chaos::{Plan, run};

#[tokio::main]
async fn main() {
    let plan = Plan::parse_from(std::env::args().filter(|argument| argument != "--bench"));
    let [queue, stream, effects] = run(plan, &mut support::cluster().await).await;
    println!("{plan:?}\nThe queue: {queue:#?}\nThe stream, whose duplicates are all from promotions: {stream:#?}");
    println!("The effects of the workers: {effects:#?}");
}
