//! `cancel` and `erase`.

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::choice::Rows;
use crate::{
    cli::output::{self, Format, print},
    postgres::{Chosen, RowFilter, Store},
};

const BATCH_ROWS: usize = 2000;
/// A row that is updated meanwhile must be looked for again.
const SEARCHES: usize = 10;

#[derive(Clone, clap::Args)]
pub struct Arguments {
    /// Say how many rows would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub rows: Rows,
}

pub async fn cancel(store: &mut Store, Arguments { dry_run, yes, format, rows }: Arguments) -> Result<()> {
    let filter = RowFilter { is_published: Some(false), ..rows.filter() };
    let chosen = output::searching(store.choose(&filter)).await?;
    let mut count = chosen.unpublished;
    if !dry_run && count > 0 {
        if !yes {
            output::confirm(&format!(
                "Delete {}, never to be {}?",
                output::rows(count),
                if store.settings.acts_on_inbox { "processed" } else { "sent" }
            ))?;
        }
        count = remove(store, filter, chosen).await?;
    }
    output::report_change(format, dry_run, "cancelled", count)
}

pub async fn erase(store: &mut Store, Arguments { dry_run, yes, format, rows }: Arguments) -> Result<()> {
    let filter = rows.filter();
    let chosen = output::searching(store.choose(&filter)).await?;
    let (mut count, unpublished) = (chosen.places.len() as u64, chosen.unpublished);
    let (mut copies, is_inbox) = (store.choose_copies(&filter).await?, store.settings.acts_on_inbox);
    let summary = |count, copies: &[i64]| match is_inbox {
        true => format!("{} ({unpublished} unprocessed)", output::rows(count)),
        false => format!("{} ({unpublished} unpublished) and {} discarded", output::rows(count), copies.len()),
    };
    if !dry_run && count as usize + copies.len() > 0 {
        if !yes {
            output::confirm(&format!("Erase {}, for good?", summary(count, &copies)))?;
        }
        count = remove(store, filter.clone(), chosen).await?;
        // One may have been discarded meanwhile.
        copies = store.choose_copies(&filter).await?;
        for batch in copies.chunks(BATCH_ROWS) {
            store.remove_copies(batch).await?;
        }
    }
    if !(dry_run || is_inbox) {
        // The errors of rows that were deleted in some other way would stay until a relay next tidies.
        store.tidy_all_records().await?;
        store.tidy_batches().await?;
    }
    match (format.json, dry_run) {
        (true, _) if is_inbox => {
            output::print_json(&json!({ "erased": count, "unprocessed": unpublished, "dry_run": dry_run }))
        }
        (true, _) => output::print_json(
            &json!({ "erased": count, "unpublished": unpublished, "discarded": copies.len(), "dry_run": dry_run }),
        ),
        (false, true) => print(format!("{} would be erased; nothing was changed", summary(count, &copies))),
        (false, false) => print(format!("Erased {}", summary(count, &copies))),
    }
}

async fn remove(store: &mut Store, filter: RowFilter, mut chosen: Chosen) -> Result<u64> {
    // Rows that came after the question are not part of the answer.
    let filter = RowFilter { not_after_id: chosen.last_id, ..filter };
    let (progress, mut removed) = (output::progress(chosen.places.len() as u64), 0);
    for _ in 0..SEARCHES {
        let expected = removed + chosen.places.len() as u64;
        for batch in chosen.places.chunks(BATCH_ROWS) {
            let deleted = store.remove(&filter, batch).await;
            removed +=
                deleted.with_context(|| format!("stopped with {} deleted; run it again", output::rows(removed)))?;
            progress.set_position(removed);
        }
        if removed >= expected {
            progress.finish_and_clear();
            return store.announce_change().await.map(|()| removed);
        }
        chosen = store.choose(&filter).await?;
    }
    bail!("{} deleted, and the rest keep being updated or a trigger keeps them; run it again", output::rows(removed))
}
