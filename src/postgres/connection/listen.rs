//! Wake-ups by LISTEN. They are hints: polling alone is always correct.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, bail};
use sqlx::{
    AssertSqlSafe, Row,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};

use super::{
    address::{Address, SERVER},
    errors::describe,
    session::Session,
    statement::Literal,
};
use crate::{config, message::Server};

const PING_INTERVAL: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wakeups {
    Working,
    /// A pooler in transaction mode is in between.
    Pooled,
    NoTrigger,
    /// The trigger stays silent, since NOTIFY would fail PREPARE TRANSACTION.
    PreparedTransactions,
}

impl Wakeups {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Working => "commits wake the relay",
            Self::Pooled => "LISTEN does not work through this connection pooler, so the relay polls",
            Self::NoTrigger => "the table has no wake-up trigger, so the relay polls",
            Self::PreparedTransactions => {
                "max_prepared_transactions is above 0, so the trigger is silent and the relay polls"
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    Inserted,
    /// A producer has cancelled or rescheduled a row.
    Noted,
    /// A command has changed rows.
    Changed,
}

pub struct Wanted {
    /// A schema's channel has its name.
    pub channels: watch::Receiver<BTreeSet<String>>,
    /// Schemas whose triggers are to be silenced for a moment.
    pub hushes: mpsc::Receiver<String>,
    /// The one whose trigger decides whether wake-ups work.
    pub table: Option<String>,
}

/// Reports notices until the connection fails, or it turns out that none can come.
pub async fn listen(
    address: &Address,
    wanted: &mut Wanted,
    mut on_state: impl FnMut(Wakeups),
    on_notice: impl Fn(&str, Notice),
) -> Result<()> {
    let limit = address.database.timeout;
    let Some(mut listener) = in_time(limit, open(address)).await? else {
        on_state(Wakeups::Pooled);
        return Ok(());
    };
    let mut channels = BTreeSet::new();
    in_time(limit, follow(&mut listener, &mut channels, &mut wanted.channels)).await?;
    loop {
        let (state, server) = in_time(limit, trigger_state(&mut listener, wanted.table.as_deref())).await?;
        on_state(state);
        let ping_at = Instant::now() + PING_INTERVAL;
        loop {
            tokio::select! {
                received = listener.try_recv() => {
                    let notification = received.map_err(describe)?.context("the connection was closed")?;
                    on_notice(notification.channel(), match notification.payload() {
                        "" => Notice::Inserted,
                        "noted" => Notice::Noted,
                        _ => Notice::Changed,
                    });
                }
                Ok(()) = wanted.channels.changed() => in_time(limit, follow(&mut listener, &mut channels, &mut wanted.channels)).await?,
                Some(schema) = wanted.hushes.recv() => {
                    let hushing = sqlx::raw_sql(AssertSqlSafe(format!("SELECT \"{schema}\".hush()"))).execute(&mut listener);
                    in_time(limit, async { hushing.await.map_err(describe) }).await?;
                    on_notice(&schema, Notice::Inserted);
                }
                () = address.moves_from(server) => bail!("the address leads to another server now"),
                () = sleep_until(ping_at) => break,
            }
        }
    }
}

/// Without a table, it leaves the trigger out of account.
pub async fn probe_wakeups(database: &config::Database, table: Option<&str>) -> Result<Wakeups> {
    let probe = async {
        let Some(mut listener) = open(&Address::new(database)).await? else { return Ok(Wakeups::Pooled) };
        Ok(trigger_state(&mut listener, table).await?.0)
    };
    in_time(database.timeout, probe).await
}

async fn in_time<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work).await.context("the database did not answer")?
}

async fn follow(
    listener: &mut PgListener,
    channels: &mut BTreeSet<String>,
    wanted: &mut watch::Receiver<BTreeSet<String>>,
) -> Result<()> {
    let before = std::mem::replace(channels, wanted.borrow_and_update().clone());
    for channel in before.difference(channels) {
        listener.unlisten(channel).await.map_err(describe)?;
    }
    if !channels.is_subset(&before) {
        listener.listen_all(channels.difference(&before).map(String::as_str)).await.map_err(describe)?;
    }
    Ok(())
}

/// `None` if notifications cannot reach this connection.
async fn open(address: &Address) -> Result<Option<PgListener>> {
    let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
    let mut other = Session::at(address.clone());
    let pool = pool.connect_lazy_with(other.options().await?);
    let mut other_pid = async || -> Result<i32> { Ok(other.script("SELECT pg_backend_pid()").await?[0].try_get(0)?) };
    other_pid().await?;
    let mut listener = PgListener::connect_with(&pool).await.map_err(describe)?;
    listener.eager_reconnect(false);

    // A LISTEN through a pooler would stay behind on a server connection that others use, so look
    // for the signs first: our backend changes, or another client turns up on it.
    let mut pids = Vec::new();
    for _ in 0..5 {
        let pid: i32 = sqlx::raw_sql("SELECT pg_backend_pid()").fetch_one(&mut listener).await?.try_get(0)?;
        pids.push(pid);
        if pid != pids[0] || pid == other_pid().await? {
            return Ok(None);
        }
    }
    let probe = format!("outbox_probe_{:x}", fastrand::u64(..));
    listener.listen(&probe).await.map_err(describe)?;
    other.script(&format!("NOTIFY {probe}")).await?;
    let arrived = matches!(timeout(PROBE_TIMEOUT, listener.try_recv()).await, Ok(Ok(Some(_))));
    listener.unlisten(&probe).await.map_err(describe)?;
    Ok(arrived.then_some(listener))
}

async fn trigger_state(listener: &mut PgListener, table: Option<&str>) -> Result<(Wakeups, Server)> {
    let sql = format!(
        "SELECT current_setting('max_prepared_transactions') = '0', {0} IS NULL OR EXISTS (
             SELECT FROM pg_trigger WHERE tgrelid = to_regclass({0}) AND tgname = 'outbox_wake_relay' AND tgenabled <> 'D'
                 AND (tgtype & 1 = 1 OR (SELECT relkind FROM pg_class WHERE oid = tgrelid) <> 'p')),
             {SERVER}",
        Literal::from(table).0
    );
    let row = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_one(listener).await.map_err(describe)?;
    let state = match (row.try_get(0)?, row.try_get(1)?) {
        (true, true) => Wakeups::Working,
        (true, false) => Wakeups::NoTrigger,
        (false, _) => Wakeups::PreparedTransactions,
    };
    Ok((state, row.try_get(2)?))
}
