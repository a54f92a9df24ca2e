//! Leases are rows, judged by the database's clock: a session lock would survive neither a pooler
//! nor a frozen holder.

use anyhow::Result;
use sqlx::postgres::PgRow;

use super::{
    Store,
    connection::{Fields, Literal, Statement},
    mapping::Sql,
};
use crate::outbox::{
    LEASE, Renewal,
    share::{Replica, Report, Slots},
};

const ROSTER: &str = "SELECT {server}, date_part('epoch', since), id, name, partitions, ready, slots,
                             date_part('epoch', expires_at - clock_timestamp()), (report - 'resending')::text
                             {more}
                      FROM {replicas}";

impl Store {
    pub async fn renew(&mut self, id: i64, is_ready: bool, wanted: Slots, report: &Report) -> Result<Renewal> {
        let build = |sql: &Sql<'_>| {
            const RENEWED: &str = "{schema}.renew_lease($1::int8, $2::text, $3::int, $4::bool, $5::int8,
                                                        $6::int8 * interval '1 microsecond', $7::jsonb)";
            let orders = sql.render(", (SELECT {schema}.orders())", &[]);
            sql.render(ROSTER, &[("replicas", &sql.render(RENEWED, &[])), ("more", &orders)])
        };
        let relay = &self.settings.relay;
        let arguments = [
            id.into(),
            relay.name.as_str().into(),
            relay.partitions.into(),
            is_ready.into(),
            (wanted as i64).into(),
            LEASE.into(),
            serde_json::to_string(report)?.as_str().into(),
        ];
        let rows = self.run("renew", build, &arguments).await?;
        let server = Fields::of_first(&rows)?.take()?;
        let orders = serde_json::from_str(Fields::at_last(&rows[0]).take()?)?;
        Ok(Renewal { server, roster: roster(&rows)?, orders })
    }

    pub async fn leave(&mut self, id: i64) -> Result<()> {
        let build = |sql: &Sql<'_>| sql.render("DELETE FROM {schema}.replicas WHERE id = $1::int8", &[]);
        self.run("leave", build, &[id.into()]).await.map(drop)
    }

    pub async fn roster(&mut self) -> Result<Vec<Replica>> {
        let build = |sql: &Sql<'_>| {
            sql.render(
                ROSTER,
                &[("replicas", &sql.render("{schema}.replicas WHERE expires_at > now()", &[])), ("more", "")],
            )
        };
        roster(&self.run("roster", build, &[]).await?)
    }

    /// Has a listening relay take the notes about changed rows now, and not at its next poll.
    pub async fn announce_change(&mut self) -> Result<()> {
        let announce = Statement::plain("SELECT pg_notify($1::text, 'changed'), nextval($2::text)");
        self.session
            .query(&announce, &[self.settings.database.schema.as_str().into(), self.news_sequence()])
            .await
            .map(drop)
    }

    pub(super) fn news_sequence(&self) -> Literal {
        format!("\"{}\".news", self.settings.database.schema).as_str().into()
    }
}

fn roster(rows: &[PgRow]) -> Result<Vec<Replica>> {
    let mut replicas = Vec::new();
    for row in rows {
        let mut fields = Fields::of(row);
        let (_server, since): (i64, _) = (fields.take()?, fields.take_micros()?);
        let replica = Replica {
            id: fields.take()?,
            name: fields.take()?,
            partitions: fields.take::<i32>()? as u32,
            ready: fields.take()?,
            slots: fields.take::<i64>()? as Slots,
            expires_in: fields.take_micros()?.unwrap_or_default(),
            // A later release may say more than this one understands.
            report: fields.take::<Option<&str>>()?.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
            is_watching: false,
        };
        replicas.push((since, replica));
    }
    replicas.sort_by_key(|(since, replica)| (*since, replica.id));
    Ok(replicas.into_iter().map(|(_, replica)| replica).collect())
}
