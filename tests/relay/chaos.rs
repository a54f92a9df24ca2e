//! One round of each fault. `scripts/dev chaos` is the long run.

use crate::support::{
    chaos::{Plan, TableStyle, run},
    cluster,
};

#[tokio::test(flavor = "multi_thread")]
async fn the_promises_hold_through_a_round_of_faults_on_each_kind_of_table() {
    let mut nodes = cluster().await;
    for (seed, table) in [(1, TableStyle::BuiltIn), (2, TableStyle::AdoptedUpdate), (3, TableStyle::AdoptedDelete)] {
        let [_, stream, effects] = run(Plan { seed, messages: 10_000, faults: 13, table }, &mut nodes).await;
        assert!(effects.committed >= 10_000 && stream.committed > 2500);
    }
}
