//! The commands that show rows or change what becomes of them. They do the same in each outbox, and in the inbox.

mod choice;
mod failed;
mod pause;
mod remove;
pub mod replay;
mod show;

use anyhow::Result;
use clap::Subcommand;

use super::outboxes::Outboxes;
use crate::postgres::Store;

#[derive(Clone, Subcommand)]
pub enum OnRows {
    /// Find rows in any state, and say why an unpublished one waits
    Show(show::Arguments),
    /// List, show, retry or discard the rows that are retrying or dead
    #[command(subcommand)]
    Failed(failed::Command),
    /// Stop publishing on every replica, until `resume`
    Pause(pause::PauseArguments),
    /// Lift every pause, or that of one exchange
    Resume(pause::Arguments),
    /// Delete unpublished rows, so that they are never sent
    Cancel(remove::Arguments),
    /// Delete rows in any state, with every trace of them in the relay's tables
    Erase(remove::Arguments),
    /// Send published rows again
    Replay(replay::Arguments),
}

impl OnRows {
    pub async fn execute(self, outboxes: &Outboxes) -> Result<()> {
        let (format, changes_by_number) = match &self {
            Self::Show(arguments) => (arguments.format, false),
            Self::Failed(command) => (command.format(), command.changes_by_id()),
            Self::Pause(pause::PauseArguments { common: arguments, .. }) | Self::Resume(arguments) => {
                (arguments.format, false)
            }
            Self::Cancel(arguments) | Self::Erase(arguments) => (arguments.format, arguments.rows.has_ids()),
            Self::Replay(arguments) => (arguments.format(), arguments.goes_by_number()),
        };
        if changes_by_number {
            outboxes.just_one("each outbox numbers its own rows and replays")?;
        }
        let act = async |store: &mut Store| match self.clone() {
            Self::Show(arguments) => show::execute(store, arguments).await,
            Self::Failed(command) => failed::execute(store, command).await,
            Self::Pause(arguments) => pause::pause(store, arguments).await,
            Self::Resume(arguments) => pause::resume(store, arguments).await,
            Self::Cancel(arguments) => remove::cancel(store, arguments).await,
            Self::Erase(arguments) => remove::erase(store, arguments).await,
            Self::Replay(arguments) => replay::execute(store, arguments).await,
        };
        outboxes.visit(format, act).await
    }
}
