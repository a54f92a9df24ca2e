//! Which rows have which numbers in which streams.

use anyhow::{Context, Result};

use super::{
    Store,
    connection::{Fields, Literal, Statement, is_data_error},
    mapping::{Care, Sql},
};
use crate::{
    message::Server,
    outbox::streams::{Answer, Batch, Closed, Number, Numbered, Opened, Step},
};

impl Store {
    pub async fn stream_step(&mut self, step: &Step) -> Result<Answer> {
        Ok(match step {
            Step::Open { server, stream, writer, slots, cuts } => {
                let arguments = [
                    (*server).into(),
                    stream.as_str().into(),
                    writer.as_str().into(),
                    (*slots as i64).into(),
                    Literal::words(cuts.iter().map(|(writer, _)| writer.as_str())),
                    Literal::array(cuts.iter().map(|&(_, first)| first as i64)),
                ];
                Answer::Opened(self.open_writer(&arguments).await?)
            }
            Step::Fetch { ids, max_bytes } => Answer::Fetched(self.page_in_order_of(ids, *max_bytes).await?),
            Step::Number { server, batches } => Answer::Numbered(self.number(*server, batches).await?),
        })
    }

    pub async fn tidy_batches(&mut self) -> Result<()> {
        self.run("tidy_batches", |sql| sql.render(include_str!("tidy.sql"), &[]), &[]).await.map(drop)
    }

    /// Three statements in one transaction, so that each sees what was committed while the one before waited.
    async fn open_writer(&mut self, arguments: &[Literal]) -> Result<Opened> {
        let build = |sql: &Sql<'_>| {
            const LOCK: &str = "SELECT FROM pg_advisory_xact_lock('{schema}.stream_writers'::regclass::oid::integer, hashtext($2::text))";
            let candidates = sql.candidates("{position} = ANY(ARRAY(SELECT unnest(ids) FROM _batches))");
            let statements = [LOCK, include_str!("close.sql"), include_str!("strike_out.sql")];
            statements.map(|statement| sql.render(statement, &[("candidates", &candidates)])).join(";\n")
        };
        let script = |care| Statement::new(build(&Sql::new(&self.settings, &self.shape, care)));
        let [fast, careful] = [Care::Fast, Care::RowByRow].map(script);
        let rows = match self.session.query_on_indexes(&fast, arguments).await {
            Err(error) if is_data_error(&error) => self.session.query_on_indexes(&careful, arguments).await?,
            rows => rows?,
        };
        let mut fields =
            Fields::of(rows.get(1).context("the database has restarted, or the address leads to another server")?);
        let mut opened = Opened { has_new_history: fields.take()?, ..Opened::default() };
        let (writers, lasts, settled): (Vec<String>, Vec<i64>, Vec<i64>) =
            (fields.take()?, fields.take()?, fields.take()?);
        for (writer, (last, settled)) in writers.into_iter().zip(lasts.into_iter().zip(settled)) {
            opened.closed.push(Closed { writer, last: last as Number, settled: settled as Number });
        }
        for mut fields in rows[2..].iter().map(Fields::of) {
            let writer: String = fields.take()?;
            let numbered =
                |(number, id, version, is_sound)| Numbered { writer: writer.clone(), number, id, version, is_sound };
            opened.owed.extend(serde_json::from_str::<Vec<_>>(fields.take()?)?.into_iter().map(numbered));
        }
        Ok(opened)
    }

    async fn number(&mut self, server: Server, batches: &[Batch]) -> Result<Vec<String>> {
        let tickets = || batches.iter().flat_map(|batch| &batch.tickets);
        let highs: Vec<i64> = batches
            .iter()
            .scan(0, |end, batch| {
                *end += batch.tickets.len() as i64;
                Some(*end)
            })
            .collect();
        let arguments = [
            server.into(),
            Literal::words(batches.iter().map(|batch| batch.writer.as_str())),
            Literal::array(batches.iter().map(|batch| batch.first as i64)),
            Literal::array(batches.iter().map(|batch| batch.settled as i64)),
            Literal::array(batches.iter().zip(&highs).map(|(batch, high)| high - batch.tickets.len() as i64 + 1)),
            Literal::array(highs),
            Literal::array(tickets().map(|ticket| ticket.id)),
            Literal::array(tickets().map(|ticket| ticket.version.into())),
        ];
        let build = |sql: &Sql<'_>| sql.render(include_str!("number.sql"), &[]);
        Fields::of_first(&self.run("number", build, &arguments).await?)?.take()
    }
}
