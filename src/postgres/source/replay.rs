//! Reads the rows that a replay still owes, and strikes off those that it has sent.

use anyhow::{Result, ensure};

use crate::{
    message::{RowId, Server, clipped},
    outbox::{Owed, ReplayNumber, ReplayStep, Standing},
    postgres::{
        Store,
        connection::{Fields, Literal},
    },
};

impl Store {
    /// Only for a store of the published rows.
    pub async fn replay_step(&mut self, step: &ReplayStep) -> Result<Owed> {
        match step {
            ReplayStep::Read { replay, after, limit, max_bytes } => {
                self.owed(*replay, *after, *limit, *max_bytes).await
            }
            ReplayStep::Write { replay, server, sent, failure } => {
                let failure = failure.as_ref().map(|(id, failure)| (*id, clipped(&failure.error, 1024)));
                self.strike_off(*replay, *server, sent, true, failure)
                    .await
                    .map(|()| Owed { server: *server, ..Owed::default() })
            }
        }
    }

    async fn owed(&mut self, replay: ReplayNumber, after: RowId, limit: usize, max_bytes: usize) -> Result<Owed> {
        let arguments = [replay.into(), after.into(), limit.into()];
        let listed = self.run("owed", |sql| sql.render(include_str!("sql/owed.sql"), &[]), &arguments).await?;
        let mut fields = Fields::of_first(&listed)?;
        let (server, has_ended, to_queue): (Server, bool, Option<String>) =
            (fields.take()?, fields.take()?, fields.take()?);
        let (mut ids, stamps): (Vec<RowId>, Vec<i64>) = (fields.take()?, fields.take()?);
        if ids.is_empty() {
            return Ok(Owed { server, has_ended, ..Owed::default() });
        }
        let page = self.stamped_page(&ids, &stamps, max_bytes).await?;
        ensure!(page.server == server, "the address leads to another server");
        if let Some(last) = page.rows.last().filter(|_| page.bytes > max_bytes) {
            ids.retain(|&id| id <= last.ticket.id);
        }
        let mut rows = Vec::new();
        for found in page.rows {
            // Its body was changed in mid-read.
            let Standing::Due(mut row) = found.standing else {
                ids.retain(|&id| id < found.ticket.id);
                break;
            };
            to_queue.iter().for_each(|queue| row.message.redirect_to(queue));
            rows.push(*row);
        }
        let through = ids.last().copied().unwrap_or(after);
        ids.retain(|id| rows.binary_search_by_key(id, |row| row.ticket.id).is_err());
        if !ids.is_empty() {
            self.strike_off(replay, server, &ids, false, None).await?;
        }
        Ok(Owed { server, rows, through: Some(through), has_ended })
    }

    /// Rows that were not sent are gone from the table.
    async fn strike_off(
        &mut self,
        replay: ReplayNumber,
        server: Server,
        ids: &[RowId],
        were_sent: bool,
        failure: Option<(RowId, String)>,
    ) -> Result<()> {
        let (failed_id, error) = failure.unzip();
        let arguments = [
            replay.into(),
            server.into(),
            Literal::array(ids.iter().copied()),
            were_sent.into(),
            failed_id.into(),
            error.as_deref().into(),
        ];
        let rows =
            self.run("strike_off", |sql| sql.render(include_str!("sql/strike_off.sql"), &[]), &arguments).await?;
        ensure!(Fields::of_first(&rows)?.take::<Server>()? == server, "the address leads to another server");
        Ok(())
    }
}
