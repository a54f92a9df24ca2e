//! One pass of retention, over an outbox or over one queue's part of the inbox.

use std::time::Duration;

use anyhow::Result;
use prometheus::IntCounter;
use tokio::time::sleep;

use crate::{message::RowId, outbox::BEFORE_ALL};

/// Old rows that must stay are walked over by every pass, so a pass that met many comes rarely.
const REST_AFTER_FRUITLESS: u32 = 100;

/// `page` gives what `Store::prune` does, and how long that took. Returns the least pause before the next pass.
pub async fn prune(
    pruned: &IntCounter,
    is_ours: impl Fn() -> bool,
    page: impl AsyncFn(RowId) -> (Result<(Option<RowId>, u64)>, Duration),
) -> Result<Duration> {
    let (mut next, mut fruitless) = (Some(BEFORE_ALL), Duration::ZERO);
    while let Some(after) = next.filter(|_| is_ours()) {
        let (page, took) = page(after).await;
        let (last, deleted) = page?;
        pruned.inc_by(deleted);
        fruitless += if deleted == 0 { took } else { Duration::ZERO };
        next = last;
        sleep(took * 2).await;
    }
    Ok(fruitless * REST_AFTER_FRUITLESS)
}
