//! Stores and lifts pauses.

use anyhow::Result;

use crate::{
    outbox::{Orders, Pause},
    postgres::{
        Store,
        connection::{Fields, Literal},
    },
};

impl Store {
    pub async fn orders(&mut self) -> Result<Orders> {
        let rows = self.run("orders", |sql| sql.render("SELECT {schema}.orders()", &[]), &[]).await?;
        Ok(serde_json::from_str(Fields::of_first(&rows)?.take()?)?)
    }

    /// A pause that is there already stays as it is. `user` is who runs the command, beside the role.
    pub async fn pause(&mut self, exchange: Option<&str>, user: Option<&str>, reason: Option<&str>) -> Result<()> {
        const PAUSE: &str = "INSERT INTO {schema}.pauses (exchange, paused_by, reason)
            SELECT $1::text, concat_ws(' as ', nullif($2::text, session_user), session_user), $3::text
            FROM pg_advisory_xact_lock('{schema}.replicas'::regclass::oid::integer, 0)
            ON CONFLICT DO NOTHING";
        self.run("pause", |sql| sql.render(PAUSE, &[]), &[exchange.into(), user.into(), reason.into()]).await?;
        self.announce_change().await
    }

    pub async fn resume(&mut self, pauses: &[&Pause]) -> Result<()> {
        const RESUME: &str = "DELETE FROM {schema}.pauses WHERE number = ANY($1::int8[])";
        let numbers = Literal::array(pauses.iter().map(|pause| pause.number));
        self.run("resume", |sql| sql.render(RESUME, &[]), &[numbers]).await?;
        self.announce_change().await
    }
}
