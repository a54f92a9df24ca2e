//! Wake-ups by LISTEN. They are hints: polling alone is always correct.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use sqlx::{
    AssertSqlSafe, Row,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use super::{
    address::{Address, SERVER},
    errors::describe,
    session::Session,
    statement::quoted,
};
use crate::{config::Settings, message::Server};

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

pub enum Notice {
    State(Wakeups),
    Inserted,
    /// A producer has cancelled or rescheduled a row.
    Noted,
    /// A command has changed rows.
    Changed,
}

/// Reports notices until the connection fails, or it turns out that none can come. Each signal on
/// `hush` silences the trigger for a moment.
pub async fn listen(
    settings: &Settings,
    address: &Address,
    hush: &Notify,
    mut report: impl FnMut(Notice),
) -> Result<()> {
    let limit = settings.database.timeout;
    let Some(mut listener) = timeout(limit, open(settings, address)).await.context("the database did not answer")??
    else {
        report(Notice::State(Wakeups::Pooled));
        return Ok(());
    };
    loop {
        let (state, server) =
            timeout(limit, trigger_state(&mut listener, settings)).await.context("the database did not answer")??;
        report(Notice::State(state));
        let ping_at = Instant::now() + PING_INTERVAL;
        loop {
            tokio::select! {
                received = listener.try_recv() => {
                    let notification = received.map_err(describe)?.context("the connection was closed")?;
                    report(match notification.payload() {
                        "" => Notice::Inserted,
                        "noted" => Notice::Noted,
                        _ => Notice::Changed,
                    });
                }
                () = hush.notified() => {
                    let sql = AssertSqlSafe(format!("SELECT \"{}\".hush()", settings.database.schema));
                    let hushed = timeout(limit, sqlx::raw_sql(sql).execute(&mut listener)).await;
                    hushed.context("the database did not answer")?.map_err(describe)?;
                    report(Notice::Inserted);
                }
                () = address.moves_from(server) => bail!("the address leads to another server now"),
                () = sleep_until(ping_at) => break,
            }
        }
    }
}

pub async fn probe_wakeups(settings: &Settings) -> Result<Wakeups> {
    let probe = async {
        let Some(mut listener) = open(settings, &Address::new(&settings.database)).await? else {
            return Ok(Wakeups::Pooled);
        };
        Ok(trigger_state(&mut listener, settings).await?.0)
    };
    timeout(settings.database.timeout, probe).await.context("the database did not answer")?
}

/// `None` if notifications cannot reach this connection.
async fn open(settings: &Settings, address: &Address) -> Result<Option<PgListener>> {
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
    if arrived {
        listener.listen(&settings.database.schema).await.map_err(describe)?;
    }
    Ok(arrived.then_some(listener))
}

async fn trigger_state(listener: &mut PgListener, settings: &Settings) -> Result<(Wakeups, Server)> {
    let sql = format!(
        "SELECT current_setting('max_prepared_transactions') = '0', EXISTS (
             SELECT FROM pg_trigger WHERE tgrelid = to_regclass({}) AND tgname = 'outbox_wake_relay' AND tgenabled <> 'D'
                 AND (tgtype & 1 = 1 OR (SELECT relkind FROM pg_class WHERE oid = tgrelid) <> 'p')),
             {SERVER}",
        quoted(&settings.table.name)
    );
    let row = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_one(listener).await.map_err(describe)?;
    let state = match (row.try_get(0)?, row.try_get(1)?) {
        (true, true) => Wakeups::Working,
        (true, false) => Wakeups::NoTrigger,
        (false, _) => Wakeups::PreparedTransactions,
    };
    Ok((state, row.try_get(2)?))
}
