//! Leases are rows, judged by the database's clock: a session lock would survive neither a pooler
//! nor a frozen holder.

use anyhow::Result;
use sqlx::postgres::PgRow;

use super::{
    session::Fields,
    store::{Care, Sql, Store},
};
use crate::{
    message::Micros,
    pipeline::share::{Replica, Slots},
};

pub struct Heartbeat {
    pub id: i64,
    pub ready: bool,
    pub wanted: Slots,
    pub lease: Micros,
}

pub struct Beat {
    pub roster: Vec<Replica>,
    /// When this changes, all that was read must be read again.
    pub epoch: String,
}

impl Store {
    pub async fn heartbeat(&mut self, heartbeat: &Heartbeat) -> Result<Beat> {
        let relay = &self.settings.relay;
        let arguments = [
            heartbeat.id.into(),
            relay.name.as_str().into(),
            relay.partitions.into(),
            heartbeat.ready.into(),
            (heartbeat.wanted as i64).into(),
            heartbeat.lease.into(),
        ];
        beat(&self.run("heartbeat", |sql| sql.render(include_str!("sql/heartbeat.sql"), &[]), &arguments).await?)
    }

    pub async fn leave(&mut self, id: i64) -> Result<()> {
        let build = |sql: &Sql<'_>| sql.render("DELETE FROM {schema}.replicas WHERE id = $1::int8", &[]);
        self.run("leave", build, &[id.into()]).await.map(drop)
    }

    pub async fn roster(&mut self) -> Result<Vec<Replica>> {
        const ROSTER: &str = "SELECT id, name, partitions, ready, slots, date_part('epoch', expires_at - now()),
                                     NULL::text, date_part('epoch', since)
                              FROM {schema}.replicas WHERE expires_at > now()";
        Ok(beat(&self.run("roster", |sql| sql.render(ROSTER, &[]), &[]).await?)?.roster)
    }

    /// A command calls this first, so that a missing grant stops it before it changes anything.
    pub async fn check_may_announce(&mut self) -> Result<()> {
        let build = |sql: &Sql<'_>| sql.render("UPDATE {schema}.control SET revision = revision WHERE false", &[]);
        self.run("may_announce", build, &[]).await.map(drop)
    }

    /// Makes every running relay read the table afresh, at once if it is listening.
    pub async fn announce_change(&mut self) -> Result<()> {
        const ANNOUNCE: &str =
            "UPDATE {schema}.control SET revision = revision + 1 RETURNING pg_notify($1::text, 'changed')";
        let statement = self.statement("announce", Care::Fast, |sql| sql.render(ANNOUNCE, &[]));
        self.session.query(&statement, &[self.settings.database.schema.as_str().into()]).await.map(drop)
    }
}

fn beat(rows: &[PgRow]) -> Result<Beat> {
    let (mut replicas, mut epoch) = (Vec::new(), String::new());
    for row in rows {
        let mut fields = Fields::of(row);
        let replica = Replica {
            id: fields.take()?,
            name: fields.take()?,
            partitions: fields.take::<i32>()? as u32,
            ready: fields.take()?,
            slots: fields.take::<i64>()? as Slots,
            expires_in: fields.take_micros()?.unwrap_or_default(),
        };
        epoch = fields.take::<Option<String>>()?.unwrap_or(epoch);
        replicas.push((fields.take_micros()?, replica));
    }
    replicas.sort_by_key(|(since, replica)| (*since, replica.id));
    Ok(Beat { roster: replicas.into_iter().map(|(_, replica)| replica).collect(), epoch })
}
